import json
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper
from PIL import Image

from tests.helpers.graphs import CLASSES, evaluate_graph, make_frames, make_tiny_graph, write_model


@pytest.fixture(autouse=True)
def _write_site(tmp_path, monkeypatch):
    """Write 60 day and 60 night images that old.onnx classifies correctly."""
    monkeypatch.chdir(tmp_path)
    images = make_frames(120)
    for image_index, class_index in enumerate(
        evaluate_graph(make_tiny_graph(), images)[0].argmax(1)
    ):
        directory = Path("site", "night" if image_index % 2 else "day", CLASSES[class_index])
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[image_index]).save(directory / f"{image_index}.png")
    write_model(Path("old.onnx"))


def write_model_with_reordered_head(order, classes):
    graph = make_tiny_graph()
    (head,) = (initializer for initializer in graph.graph.initializer if initializer.name == "head")
    head.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(head)[order], "head"))
    return write_model(Path("new.onnx"), graph, classes=tuple(classes))


def test_compare_exits_1_only_for_less_accurate_model(dgdeploy):
    write_model_with_reordered_head([1, 2, 0], CLASSES)
    code, out, _ = dgdeploy("compare", "new.onnx", "old.onnx", "--data", "site")
    assert code == 1
    assert "In domain night, accuracy dropped by 100.0 points" in out
    assert dgdeploy("compare", "old.onnx", "new.onnx", "--data", "site", "--strict").code == 0


def test_compare_matches_classes_by_name(dgdeploy):
    write_model_with_reordered_head([1, 2, 0], np.array(CLASSES)[[1, 2, 0]].tolist())
    command = ("compare", "new.onnx", "old.onnx", "--data", "site")
    code, out, _ = dgdeploy(*command, "--json")
    assert code == 0
    rows = json.loads(out)["domains"].values()
    assert [(row["images"], row["accuracy"], row["flip_rate"]) for row in rows] == [(60, 1, 0)] * 2
    assert dgdeploy(*command, "--strict").code == 1  # 60 images cannot bound the drop by 1 point


def test_compare_min_recall_fails_class_unknown_to_both_models(dgdeploy):
    Path("site/day/dog").mkdir()
    Image.fromarray(make_frames(1, seed=1)[0]).save("site/day/dog/0.png")
    command = ("compare", "old.onnx", "old.onnx", "--data", "site")
    assert dgdeploy(*command).code == 0
    code, out, err = dgdeploy(*command, "--min-recall", 50)
    assert code == 1
    assert "In class dog, recall is 0.0%, below the minimum of 50.0%." in out
    assert "Neither model knows these classes" in err


def test_compare_reports_wrong_layout(dgdeploy):
    code, _, err = dgdeploy(
        "compare", "old.onnx", "old.onnx", "--data=site", "--layout=class/domain"
    )
    assert code == 2
    assert "--layout" in err


def test_bench_exits_1_above_max_p99(dgdeploy):
    command = ("bench", "old.onnx", "--seconds", 0.01, "--images", "site", "--max-p99")
    assert dgdeploy(*command, 0).code == 1
    assert dgdeploy(*command, 1e9).code == 0


def test_compare_infers_the_layout_as_verify_does(dgdeploy):
    write_model_with_reordered_head([1, 2, 0], CLASSES)
    code, out, _ = dgdeploy("compare", "old.onnx", "new.onnx", "--data", "site/night", "--json")
    assert (code, json.loads(out)["domains"]["night"]["images"]) == (0, 60)


def test_compare_headline_reports_chance_accuracy_and_identical_files(dgdeploy):
    write_model_with_reordered_head([0, 0, 0], CLASSES)
    out = dgdeploy("compare", "new.onnx", "new.onnx", "--data", "site").out
    assert "parity does not apply; accuracy" in out.splitlines()[0]
    assert "not shown to be above chance" in out.splitlines()[0]
