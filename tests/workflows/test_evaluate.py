import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec import structs

from dgdeploy import workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.export.onnx_utils import save_model
from dgdeploy.runtime.card import Calibration, read_card
from tests.helpers.graphs import CLASSES, evaluate_graph, make_frames, make_tiny_graph, write_model
from tests.helpers.images import save_image, write_images
from tests.helpers.paths import REPOSITORY_ROOT, STORED_DIRECTORY

COMMAND = ("evaluate", "model.onnx", "--data", "site")


@pytest.fixture(autouse=True)
def _write_site(_isolate_directories):
    """Write 40 day images that model.onnx classifies correctly, and 40 night errors."""
    images = make_frames(80)
    predictions = evaluate_graph(make_tiny_graph(), images)[0].argmax(1)
    for number, (image, prediction) in enumerate(zip(images, predictions, strict=True)):
        domain, label = ("day", prediction) if number < 40 else ("night", (prediction + 1) % 3)
        save_image(Path("site", domain, CLASSES[label], f"{number}.png"), image)
    write_model(Path("model.onnx"))


def read_rows():
    with Path("evaluation.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_evaluate_leads_with_the_worst_domain_and_ends_with_the_next_step(dgdeploy):
    code, out, _ = dgdeploy(*COMMAND)
    assert code == 0
    assert "poor, 0.0% accuracy in night" in out.splitlines()[0]
    assert re.search(r"dgdeploy adapt .*\n.*\n.*dgdeploy select .*\n$", out)
    assert {(row["domain"], row["correct"]) for row in read_rows()} == {
        ("day", "1"),
        ("night", "0"),
    }
    page = Path("evaluation.html").read_text(encoding="utf-8")
    assert '<header class="poor">' in page
    assert page.count('src="data:image/jpeg') == 24
    assert not re.search("<script|<link|https?:", page)

    result = json.loads(dgdeploy(*COMMAND, "--no-images", "--json").out)
    assert (result["accuracy"], result["domains"]["day"]["role"]) == (0.5, "unchecked")
    assert "<img" not in Path("evaluation.html").read_text(encoding="utf-8")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids < in a file name")
def test_evaluate_counts_an_unknown_class_as_errors_and_escapes_its_name():
    write_images("site/day/=<i>", count=10)
    result = workflows.evaluate("model.onnx", data="site/day")
    assert (result.unknown_classes, result.accuracy) == (["=<i>"], 0.8)
    assert "Accuracy on the other classes is 100.0%" in result.notes[-1]
    assert read_rows()[0]["label"] == "'=<i>"
    assert "<i>" not in result.page.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["evaluation.html", "evaluation.csv"])
def test_evaluate_keeps_an_unrelated_file(dgdeploy, name):
    Path(name).write_text("path,label\n")
    code, _, err = dgdeploy(*COMMAND)
    assert (code, Path(name).read_text()) == (2, "path,label\n")
    assert f"{name} exists" in err


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [("absent", "does not exist"), ("frames/a", "dgdeploy select"), ("frames", "class_map")],
)
def test_evaluate_reports_data_without_labels(dgdeploy, data, expected_message):
    write_images("frames/a", count=2)
    code, _, err = dgdeploy("evaluate", "model.onnx", "--data", data)
    assert code == 2
    assert expected_message in err


def test_evaluate_separates_training_and_validation_images():
    run = Run.open_directory(STORED_DIRECTORY / "v1-runs/finished")
    split = run.load_split()
    shutil.copytree(STORED_DIRECTORY / "v1-runs/images", "copy")
    result = workflows.evaluate(run.directory, data="copy")
    assert result.trained_images == len(split.train)
    for role, index in (("unseen", split.held_out), ("source validation", split.validation)):
        assert sum(row.images for row in result.domains.values() if row.role == role) == len(index)
    (held_out,) = run.recipe.data.held_out
    assert result.accuracy == pytest.approx(run.result.domains[held_out].accuracy)


def test_evaluate_and_predict_show_review_decisions(dgdeploy):
    graph = make_tiny_graph()
    logits = evaluate_graph(graph, make_frames(80))[0]
    logits.sort(axis=1)
    gaps = sorted(logits[:, -1] - logits[:, -2])
    margins = (float(gaps[19] + gaps[20]) / 2,) * 3
    calibration = Calibration(id="0", site="plant", image_count=9, review_margins=margins)
    card = structs.replace(read_card(Path("model.onnx")), calibration=calibration)
    save_model(graph, card, Path("model.onnx"))
    result = workflows.evaluate("model.onnx", data="site")
    assert sum(row.review_rate * row.images for row in result.domains.values()) == pytest.approx(20)
    assert "Sent to review" in result.page.read_text(encoding="utf-8")
    rows = csv.DictReader(dgdeploy("predict", "model.onnx", "site", "--csv").out.splitlines())
    assert sum(int(row["needs_review"]) for row in rows) == 20


def test_evaluate_needs_no_training_dependency(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnx', 'matplotlib', 'pyarrow']));"
        f"from dgdeploy import cli; cli.main({list(COMMAND)})"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    assert "class activation maps" in Path("evaluation.html").read_text(encoding="utf-8")
