import os
import re
import shutil
import subprocess
from pathlib import Path

import onnx
import pytest

from dgdeploy import workflows
from dgdeploy.artifacts.run import Run
from tests.helpers.domain_damage import blank_chalk_domain
from tests.helpers.paths import STORED_DIRECTORY


def generate_report(dgdeploy, run, *options):
    assert dgdeploy("report", "--seconds", 0.01, *options).code == 0
    return run.report_path.read_text(encoding="utf-8")


def get_parity_status(html):
    return re.search(r"<h1>Accuracy: .* Parity: (\w+)\..*</h1>", html)[1]


@pytest.fixture
def damaged_run(run):
    onnx.save(blank_chalk_domain(onnx.load(run.model("int8"))), run.model("int8"))
    return run


def test_report_status_follows_current_file_content(dgdeploy, run):
    for precision in ("fp16", "int8", "int8-trt"):
        run.model(precision).unlink()
    html = generate_report(dgdeploy, run)
    assert get_parity_status(html) == "pass"
    assert f"<h1>Accuracy: {run.result.domains['chalk'].accuracy:.1%} in chalk (unseen; " in html
    assert html.count("<polyline") == 1 + len(run.load_epochs()[0].losses)
    assert str(run.load_split().index.root) not in html

    onnx.save(blank_chalk_domain(onnx.load(run.model())), run.model())
    html = generate_report(dgdeploy, run)
    assert (get_parity_status(html), "unverified" in html) == ("unproven", True)


def test_report_shows_failure_first_with_changed_images(dgdeploy, damaged_run):
    assert dgdeploy("verify", "model.int8.onnx").code == 1
    html = generate_report(dgdeploy, damaged_run)
    assert get_parity_status(html) == "fail"
    assert "In domain chalk, accuracy dropped" in html.partition("</header>")[0]
    assert html.count('src="data:image/jpeg') >= 16
    assert "<img" not in generate_report(dgdeploy, damaged_run, "--no-images")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_report_escapes_names_in_browser(dgdeploy, recipe, shapes, tmp_path):
    name = "<h1 id=x>{{7*7}}&amp;"
    data = shutil.copytree(shapes, tmp_path / "data")
    for domain_directory in data.iterdir():
        (domain_directory / "star").rename(domain_directory / name)
    (data / "night").rename(data / name)
    run = workflows.train(recipe, data=data)
    workflows.export(run, plan=False)
    generate_report(dgdeploy, run)
    command = ["chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]
    command += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command += [
        f"--user-data-dir={tmp_path / 'browser'}",
        "--dump-dom",
        run.report_path.resolve().as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert re.findall("<h1[^>]*>([^<:]*)", dom) == ["Accuracy"]
    assert dom.count("&lt;h1 id=x&gt;{{7*7}}&amp;amp;") >= 5
    assert not re.search("<script|<link|https?:", dom)


def test_report_keeps_an_unrelated_file(dgdeploy):
    Path("index.html").write_text("mine")
    code, _, err = dgdeploy("report", STORED_DIRECTORY / "v1-runs/finished", "--out", "index.html")
    assert (code, Path("index.html").read_text()) == (2, "mine")
    assert "--out" in err


def test_report_lists_errors_without_images_if_they_are_missing(dgdeploy, monkeypatch):
    load_logits = Run.load_reference_logits
    monkeypatch.setattr(Run, "load_reference_logits", lambda *arguments: -load_logits(*arguments))
    run = shutil.copytree(STORED_DIRECTORY / "v1-runs/finished", Path("run"))
    (run / "verdicts.jsonl").unlink()
    code, _, err = dgdeploy("report", run, "--seconds", 0.01)
    assert code == 0
    assert "The errors are listed without images" in err


def test_report_without_model_files_suggests_export(dgdeploy):
    shutil.copytree(STORED_DIRECTORY / "v1-runs/imported", "run")
    code, _, err = dgdeploy("report", "run")
    assert code == 2
    assert "dgdeploy export" in err
