import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx import helper, numpy_helper

from dgdeploy import Classifier, DgdeployError, workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.evaluation.history import list_file_statuses
from dgdeploy.export.onnx_utils import save_model
from dgdeploy.runtime.card import read_card
from tests.helpers.images import make_image, save_image
from tests.helpers.paths import STORED_DIRECTORY

STORED_RUNS = STORED_DIRECTORY / "v1-runs"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Images whose labels agree with the model's predictions more often than by chance."""
    directory = tmp_path_factory.mktemp("calibration") / "site"
    random = np.random.default_rng(0)
    with Classifier(STORED_RUNS / "finished/model.onnx", "cpu") as classifier:
        for seed in range(200):
            pixels = make_image(seed)
            label = classifier.predict(pixels).label
            label = label if random.random() < 0.2 else random.choice(classifier.classes)
            save_image(directory / label / f"{seed}.png", pixels)
    return directory


@pytest.fixture(autouse=True)
def _copy_stored_runs(tmp_path):
    shutil.copytree(STORED_RUNS, tmp_path, dirs_exist_ok=True)


def scale_logits(graph, factor):
    """Multiply the logits by `factor`, which changes no predicted class."""
    (node,) = (node for node in graph.graph.node if "logits" in node.output)
    node.output[0] = "unscaled"
    graph.graph.initializer.append(numpy_helper.from_array(np.array(factor, "f4"), "factor"))
    graph.graph.node.append(helper.make_node("Mul", ["unscaled", "factor"], ["logits"]))
    return graph


def test_calibrate_before_export_ships_thresholds_that_parity_tests(dgdeploy, site):
    result = dgdeploy("calibrate", "imported", "--data", site, "--recall", "red=90", "--json")
    calibration = json.loads(result.out)
    assert workflows.export("imported", plan=False).files[0].accepted

    paths = sorted(site.glob("*/*.png"))
    with Classifier("imported", "cpu") as classifier:
        predictions = list(classifier.predict_many(paths))
        card = classifier.card
    review_rate = np.mean([prediction.needs_review for prediction in predictions])
    assert 0 < review_rate == calibration["review_rate"] < 1
    is_recalled = [
        prediction.needs_review or prediction.label == "red"
        for path, prediction in zip(paths, predictions, strict=True)
        if path.parent.name == "red"
    ]
    assert calibration["classes"]["red"]["recall_without_review"] < 0.9 <= np.mean(is_recalled)
    assert card.temperature == calibration["temperature"]
    assert len(Run.open_directory("imported").load_calibration_hashes(card)) == len(paths)

    workflows.pack("imported", out="triton", triton=True)
    triton_card = json.loads(Path("triton/classifier_fp32/card.json").read_text())
    assert triton_card["calibration"]["review_margins"] == list(card.review_margins)

    scaled_path = Path("imported/scaled.onnx")
    graph = scale_logits(onnx.load("imported/model.onnx"), 20)
    save_model(graph, replace(card, precision="int8"), scaled_path)
    for data in (None, site):
        verdict = workflows.verify(scaled_path, backend="cpu", data=data)
        assert verdict.parity == "fail"
        assert all("recall of red with review" in failure for failure in verdict.failures)


def test_export_quantizes_with_source_temperature(site, monkeypatch):
    workflows.export("imported", plan=False)
    source_card = read_card(Path("imported/model.onnx"))
    assert workflows.calibrate("imported", data=site).temperature != source_card.temperature

    def raise_with_card(graph, split, card, tolerance):
        raise InterruptedError(card.temperature, card.calibration)

    monkeypatch.setattr("dgdeploy.workflows._export.create_quantizer", raise_with_card)
    with pytest.raises(InterruptedError) as error_info:
        workflows.export("imported", int8=True, plan=False)
    assert error_info.value.args == (source_card.temperature, None)
    assert [file.can_ship for file in list_file_statuses(Run.open_directory("imported"))] == [True]


def test_calibrate_after_export_makes_files_stale(dgdeploy, site):
    result = dgdeploy("calibrate", "finished", "--data", site, "--recall", "blue=80")
    assert "of images will go to review" in result.out
    assert result.out.endswith("Next: dgdeploy export finished --int8\n")
    with pytest.raises(DgdeployError, match="stale"):
        workflows.pack("finished")


def test_calibrate_excludes_training_images_and_reports_held_out_ones(site):
    shutil.copytree(site, "images/site")
    split = Run.open_directory("finished").load_split()
    result = workflows.calibrate("finished", data="images")
    assert result.excluded_images == len(split.train)
    assert result.held_out_images == len(split.held_out)
    assert result.review_margins == {}


def test_calibrate_reads_label_file_with_paths_from_data(site):
    paths = sorted(site.glob("*/*.png"))
    rows = [f"{path.relative_to(site).as_posix()},{path.parent.name}" for path in paths]
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    expected = workflows.calibrate("finished", data=site)
    result = workflows.calibrate("finished", data=site, labels="labels.csv")
    assert result.classes == expected.classes
    assert result.temperature == pytest.approx(expected.temperature, rel=1e-3)


@pytest.mark.parametrize(
    ("option", "value", "expected_message"),
    [
        ("--recall", "blue=99", "needs at least 299 independent labelled images of blue"),
        ("--recall", "bleu=90", "Did you mean 'blue'?"),
        ("--recall", "blue", "must be CLASS=PERCENT"),
        ("--recall", "blue=0.95", "takes a percentage"),
        ("--recall", "blue=100", "below 100, got '100'"),
        ("--max-error", "nan", "got 'nan'"),
        ("--max-error", "5", "No threshold is shown to meet --max-error 5"),
    ],
)
def test_calibrate_stores_nothing_on_error(dgdeploy, site, option, value, expected_message):
    result = dgdeploy("calibrate", "finished", "--data", site, option, value)
    assert result.code == 2
    assert expected_message in result.err
    assert not Run.open_directory("finished").load_calibrations()


def test_verify_marks_adapted_model_and_names_next_commands(dgdeploy, site):
    path = Path("finished/model.onnx")
    assert "dgdeploy adapt" not in dgdeploy("verify", path, "--backend", "cpu").out
    assert "dgdeploy adapt" in dgdeploy("verify", path, "--backend", "cpu", "--data", site).out
    card = read_card(path)
    provenance = replace(card.provenance, domains=("day", "night (adapted)"))
    save_model(onnx.load(path), replace(card, provenance=provenance), path)
    assert "night (held out, adapted model)" in dgdeploy("verify", path, "--backend", "cpu").out
