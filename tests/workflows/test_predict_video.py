"""`predict` on videos and cameras. The stored model predicts the brightest channel."""

import csv
import io
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dgdeploy import Classifier, ImageError, workflows
from dgdeploy.data.readers import camera
from dgdeploy.workflows import _predict
from tests.helpers.images import STORED_V1, save_image

av = pytest.importorskip("av")

MODEL = STORED_V1 / "run/model.onnx"
LABELS = ("007", "=green", "bleu foncé")
TIMEOUT_SECONDS = 20


def make_frame(index):
    return np.full((32, 48, 3), 200 * np.eye(3)[index % 3], np.uint8)


def encode_jpeg(index):
    file = io.BytesIO()
    Image.fromarray(make_frame(index)).save(file, "JPEG")
    return file.getvalue()


def write_video(path, frame_count, codec="mpeg4", pixel_format="yuv420p"):
    """Write 10 frames per second that are red, green and blue in turn."""
    with av.open(str(Path(path).resolve()), "w") as container:
        stream = container.add_stream(codec, rate=10, width=48, height=32, pix_fmt=pixel_format)
        for index in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(make_frame(index))))
        container.mux(stream.encode())
    return Path(path)


def parse_rows(out):
    return [json.loads(line) for line in out.splitlines()]


@contextmanager
def serve_mjpeg(jpegs):
    """Serve `jpegs` to one client as an HTTP camera does, and yield the address."""

    def send_stream():
        with server.accept()[0] as connection, suppress(OSError):
            connection.recv(4096)
            connection.sendall(
                b"HTTP/1.1 200 OK\r\nConnection: close\r\n"
                b"Content-Type: multipart/x-mixed-replace;boundary=b\r\n\r\n"
            )
            for jpeg in jpegs:
                header = f"--b\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                connection.sendall(header.encode() + jpeg + b"\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=send_stream, daemon=True).start()
        yield f"127.0.0.1:{server.getsockname()[1]}"


def iter_live_jpegs():
    for index in range(200 * TIMEOUT_SECONDS):
        yield encode_jpeg(index)
        time.sleep(0.005)


@pytest.fixture(autouse=True)
def _bypass_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a:b.MP4", "libx264"), ("clip.ts", "mpeg4"), ("clip.avi", "mpeg4"), ("clip.h264", "libx264")],
)
def test_predict_classifies_every_frame_of_a_video(name, codec):
    results = list(workflows.predict(MODEL, [write_video(name, 150, codec)]))
    assert [(frame.source, frame.index) for frame, _ in results] == [(name, i) for i in range(150)]
    assert [frame.time for frame, _ in results] == pytest.approx(np.arange(150) / 10, abs=1e-4)
    assert [prediction.label for _, prediction in results] == list(LABELS) * 50


def test_predict_prints_frame_and_time_in_every_format(dgdeploy):
    arguments = ("predict", MODEL, write_video("=a.mp4", 2), save_image("b.png", make_frame(2)))
    rows = parse_rows(dgdeploy(*arguments, "--json").out)
    assert [list(row.values())[:-1] for row in rows] == [
        ["=a.mp4", 0, 0.0, "007"],
        ["=a.mp4", 1, 0.1, "=green"],
        ["b.png", "bleu foncé"],
    ]
    assert list(rows[0]) == ["image", "frame", "time", "label", "confidence"]
    assert [row[:4] for row in csv.reader(io.StringIO(dgdeploy(*arguments, "--csv").out))] == [
        ["image", "frame", "time", "label"],
        ["'=a.mp4", "0", "0.0", "007"],
        ["'=a.mp4", "1", "0.1", "'=green"],
        ["b.png", "", "", "bleu foncé"],
    ]
    heading, _, frame_row, image_row = dgdeploy(*arguments).out.splitlines()
    assert frame_row.split()[2:] == ["1", "0.100", "=a.mp4"]
    assert heading.index("Image") == frame_row.index("=a.mp4") == image_row.index("b.png")


def test_predict_continues_after_damaged_frames_and_videos(dgdeploy):
    content = bytearray(write_video("a.avi", 6, "mjpeg", "yuvj420p").read_bytes())
    with av.open("a.avi") as container:
        packet = list(container.demux())[2]
        start = content.index(bytes(packet))
        content[start : start + packet.size] = b"x" * packet.size
    Path("a.avi").write_bytes(content)
    Path("b.mp4").write_text("not a video")
    videos = ("a.avi", "b.mp4", "missing.mkv", write_video("c.mkv", 1))
    code, out, err = dgdeploy("predict", MODEL, *videos, "--json")
    assert [(row["image"], row["frame"], row["label"]) for row in parse_rows(out)] == [
        *(("a.avi", index, LABELS[index % 3]) for index in (0, 1, 3, 4, 5)),
        ("c.mkv", 0, "007"),
    ]
    assert code == 2
    for expected in ("1 damaged packet, the first near frame 2", "b.mp4", "missing.mkv", "3 files"):
        assert expected in err


def test_predict_bounds_read_ahead_in_a_video(monkeypatch):
    converted_frames = []
    convert_to_rgb = _predict.convert_to_rgb

    def record_frame(frame):
        converted_frames.append(frame)
        return convert_to_rgb(frame)

    monkeypatch.setattr(_predict, "convert_to_rgb", record_frame)
    stream = workflows.predict(MODEL, [write_video("clip.mp4", 300)], threads=1)
    assert len(list(islice(stream, 5))) == 5
    time.sleep(0.1)
    stream.close()
    assert len(converted_frames) < 60


def test_predict_keeps_printed_rows_when_a_video_is_interrupted(dgdeploy, monkeypatch):
    read_video = _predict.read_video

    def read_until_interrupt(path):
        yield from islice(read_video(path), 7)
        raise KeyboardInterrupt

    monkeypatch.setattr(_predict, "read_video", read_until_interrupt)
    code, out, _ = dgdeploy("predict", MODEL, write_video("clip.mp4", 20), "--json")
    assert (code, [row["frame"] for row in parse_rows(out)]) == (130, list(range(7)))


@pytest.mark.parametrize("keep_stale", [False, True])
def test_predict_drops_stale_camera_frames_by_default(keep_stale):
    jpegs = [encode_jpeg(index) for index in range(200)]
    jpegs[150] = b"x" * 100
    results = []

    def consume_slowly(stream):
        for result in stream:
            results.append(result)
            time.sleep(0 if keep_stale else 0.05)

    # The server disconnects after the last frame.
    with serve_mjpeg(jpegs) as address, pytest.raises(ImageError, match=address):
        consume_slowly(workflows.predict(MODEL, camera=f"http://{address}/", keep_stale=keep_stale))
    indices = [frame.index for frame, _ in results]
    assert [prediction.label for _, prediction in results] == [LABELS[i % 3] for i in indices]
    if keep_stale:
        assert indices == [*range(150), *range(151, 200)]
    else:
        assert (indices[-1], indices) == (199, sorted(set(indices)))
        assert len(indices) < 100


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_predict_ends_cleanly_on_ctrl_c_and_hides_the_password():
    with serve_mjpeg(iter_live_jpegs()) as address:
        url = f"http://user:secret@{address}/live?token=secret"
        with subprocess.Popen(
            [sys.executable, "-m", "dgdeploy", "predict", MODEL, "--camera", url, "--json"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"PYTHONUNBUFFERED": ""},
            # A shell's background job inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            first_line = process.stdout.readline()
            process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=TIMEOUT_SECONDS)
    rows = parse_rows((first_line + out).decode())
    assert process.returncode == 0
    assert {row["image"] for row in rows} == {f"http://{address}/live"}
    assert err.decode().splitlines()[-1].startswith("Classified ")


def test_predict_reports_a_camera_that_stalls(monkeypatch):
    monkeypatch.setattr(camera, "_TIMEOUT_SECONDS", 0.3)
    is_finished = threading.Event()

    def iter_jpegs():
        yield from map(encode_jpeg, range(150))
        is_finished.wait(TIMEOUT_SECONDS)

    with serve_mjpeg(iter_jpegs()) as address, pytest.raises(ImageError, match=r"no data for 0\.3"):
        list(workflows.predict(MODEL, camera=f"http://{address}/"))
    is_finished.set()


@pytest.mark.parametrize(
    ("platform", "name", "expected_url", "expected_format"),
    [
        ("linux", 2, "/dev/video2", "v4l2"),
        ("linux", "/dev/v4l/by-id/usb", "/dev/v4l/by-id/usb", "v4l2"),
        ("darwin", 0, "0", "avfoundation"),
        ("win32", "USB Camera", "video=USB Camera", "dshow"),
    ],
)
def test_read_camera_opens_the_platform_device(
    monkeypatch, platform, name, expected_url, expected_format
):
    open_input = av.open

    def open_test_pattern(url, mode, format, container_options, timeout):
        assert (url, format) == (expected_url, expected_format)
        assert container_options["video_size"] == "48x32"
        return open_input("color=blue:size=48x32:duration=0.2", format="lavfi")

    with monkeypatch.context() as patch:
        patch.setattr(av, "open", open_test_pattern)
        patch.setattr(sys, "platform", platform)
        frames = list(camera.read_camera(name, {"video_size": "48x32"}))
    assert [position.index for position, _ in frames] == list(range(5))
    with Classifier(MODEL) as model:
        assert model.predict(_predict.convert_to_rgb(frames[0][1])).label == "bleu foncé"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "or --camera"),
        (("--camera", "clip.mp4"), "got the file clip.mp4"),
        (("--camera", "missing-device"), "Cannot read"),
        (("clip.mp4", "--camera", "missing-device"), "not both"),
        (("clip.mp4", "--camera-option", "framerate=5"), "need a camera, got framerate"),
        (("--camera", "missing-device", "--camera-option", "640x480"), "KEY=VALUE, got '640x480'"),
    ],
)
def test_predict_rejects_invalid_camera_arguments(dgdeploy, arguments, message):
    Path("clip.mp4").touch()
    code, out, err = dgdeploy("predict", MODEL, *arguments, "--csv")
    assert (code, out) == (2, "")
    assert message in err


@pytest.mark.skipif(not hasattr(av, "UnusedOptionWarning"), reason="needs a PyAV that warns")
def test_read_camera_warns_of_a_misspelled_option():
    with serve_mjpeg(iter_live_jpegs()) as address, pytest.warns(UserWarning, match="user_agnet"):
        next(camera.read_camera(f"http://{address}/", {"user_agnet": "test"}))
