"""Runs the browser example in headless Chromium."""

import json
import os
import queue
import signal
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from tests.helpers.paths import REPOSITORY_ROOT

EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples/browser"
TIMEOUT_SECONDS = 120
CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)

# Opens the unchanged page in a frame, chooses the photos, and posts what the page then shows.
DRIVER_PAGE = """<!doctype html>
<meta charset="utf-8">
<script type="module">
  const waitUntil = async (condition) => {
    while (!condition()) await new Promise((resolve) => setTimeout(resolve, 20));
  };
  const frame = Object.assign(document.createElement("iframe"), { src: "index.html" });
  await new Promise((resolve) => {
    frame.onload = resolve;
    document.body.append(frame);
  });
  const page = frame.contentDocument;
  const [input, status] = page.querySelectorAll("input, [role=status]");
  await waitUntil(() => !status.textContent.startsWith("Loading"));
  if (!input.disabled) {
    const transfer = new DataTransfer();
    for (const name of await (await fetch("photos.json")).json()) {
      const response = await fetch(encodeURIComponent(name));
      transfer.items.add(new File([await response.blob()], name));
    }
    input.files = transfer.files;
    input.dispatchEvent(new Event("change"));
    await waitUntil(() => !input.disabled);
  }
  const rows = [...page.querySelector("tbody").rows].map((row) =>
    [...row.cells].map((cell) => cell.textContent));
  fetch("result", { method: "POST", body: JSON.stringify([status.textContent, rows]) });
</script>
"""


def run_browser_example(directory, photo_names):
    """Classify photos with the model files in `directory`. Return the status and the table."""
    for name in ("index.html", "node_modules"):
        (directory / name).symlink_to(EXAMPLE_DIRECTORY / name)
    (directory / "driver.html").write_text(DRIVER_PAGE)
    (directory / "photos.json").write_text(json.dumps(photo_names))
    results = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            results.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = ["chromium", *CHROMIUM_FLAGS, f"--user-data-dir={directory / 'profile'}"]
        if os.geteuid() == 0:
            command.append("--no-sandbox")
        command.append(f"http://127.0.0.1:{server.server_port}/driver.html")
        with subprocess.Popen(command, start_new_session=True) as browser:
            try:
                return results.get(timeout=TIMEOUT_SECONDS)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()
