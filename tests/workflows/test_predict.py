"""The `predict` command. The stored model predicts the brightest channel."""

import csv
import io
import json
import os
import threading
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest

from dgdeploy import Classifier, DgdeployError
from dgdeploy.runtime.concurrency import ordered_map
from tests.helpers.images import STORED_V1, save_image

MODEL = STORED_V1 / "run/model.onnx"
RED, GREEN, BLUE = (np.full((9, 9, 3), 200 * np.eye(3)[channel], np.uint8) for channel in range(3))


def parse_labels(out):
    return {row["image"]: row["label"] for row in map(json.loads, out.splitlines())}


def test_predict_classifies_files_and_directories_in_order(dgdeploy):
    save_image("in/10.PNG", RED)
    save_image("in/2.bmp", GREEN)
    save_image("in/sub/é.tif", BLUE)
    save_image("in/.hidden.png")
    save_image("one.webp", RED)
    code, out, _ = dgdeploy("predict", MODEL, "one.webp", "in", "--json")
    assert code == 0
    assert list(parse_labels(out).items()) == [
        ("one.webp", "007"),
        ("in/2.bmp", "=green"),
        ("in/10.PNG", "007"),
        ("in/sub/é.tif", "bleu foncé"),
    ]


def test_predict_reports_unreadable_files_and_continues(dgdeploy):
    save_image("in/a.png", RED)
    save_image("in/d.png", BLUE)
    Path("in/b.jpg").touch()
    Path("in/c.png").write_bytes(save_image("whole.png").read_bytes()[:200])
    code, out, err = dgdeploy("predict", MODEL, "gone.jpg", "in", "--json")
    assert code == 2
    assert parse_labels(out) == {"in/a.png": "007", "in/d.png": "bleu foncé"}
    for expected_message in (
        "gone.jpg: No such",
        "in/b.jpg: it is empty",
        "in/c.png",
        "3 files could not",
    ):
        assert expected_message in err


def test_predict_rejects_empty_directory_before_output(dgdeploy):
    Path("empty").mkdir()
    code, out, err = dgdeploy("predict", MODEL, "empty", "--csv")
    assert (code, out) == (2, "")
    assert "no images under empty" in err


def test_predict_escapes_csv_formulas(dgdeploy):
    names = ["=1+1.png", "@a.png", "+b.png", 'c;=2,"d".png', "line\nbreak.png"]
    _, out, _ = dgdeploy("predict", MODEL, *(save_image(name, GREEN) for name in names), "--csv")
    rows = list(csv.DictReader(io.StringIO(out)))
    assert [row["image"] for row in rows] == [f"'{name}" for name in names[:3]] + names[3:]
    assert {row["label"] for row in rows} == {"'=green"}
    assert float(rows[0]["confidence"]) == pytest.approx(1 / (1 + 2 * np.exp(-200 / 64)), abs=1e-4)
    with_semicolons = csv.reader(io.StringIO(out.replace('""', "")), delimiter=";")
    assert not any(cell.startswith("=") for row in with_semicolons for cell in row)


@pytest.mark.parametrize("format_flags", [[], ["--csv"], ["--json"]])
def test_predict_accepts_non_utf8_filename(dgdeploy, format_flags):
    save_image(os.fsdecode(b"in/caf\xe9.png"), RED)
    code, out, _ = dgdeploy("predict", MODEL, "in", *format_flags)
    assert code == 0
    assert "007" in out


def test_predict_many_bounds_read_ahead():
    counter = count()
    path = save_image("a.png", BLUE)
    with Classifier(MODEL, threads=2) as model:
        predictions = list(islice(model.predict_many(path for _ in counter), 50))
    assert {prediction.label for prediction in predictions} == {"bleu foncé"}
    assert next(counter) < 100


def test_ordered_map_reports_thread_start_failure(monkeypatch):
    def fail_to_start(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    with pytest.raises(DgdeployError, match="Cannot start a worker"):
        list(ordered_map(abs, [1]))


def test_predict_top_k_ranks_classes_in_every_format(dgdeploy):
    save_image("a.png", np.full((9, 9, 3), (100, 20, 120), np.uint8))
    expected_labels = ["bleu foncé", "007", "=green"]
    record = json.loads(dgdeploy("predict", MODEL, "a.png", "--json", "--top-k", 9).out)
    top_classes = record.pop("top_k")
    assert [entry["label"] for entry in top_classes] == expected_labels
    assert sum(entry["confidence"] for entry in top_classes) == pytest.approx(1)
    assert record == json.loads(dgdeploy("predict", MODEL, "a.png", "--json").out)
    (row,) = csv.DictReader(
        io.StringIO(dgdeploy("predict", MODEL, "a.png", "--csv", "--top-k", 3).out)
    )
    assert [row["label"], row["label_2"], row["label_3"]] == ["bleu foncé", "007", "'=green"]
    table = dgdeploy("predict", MODEL, "a.png", "--top-k", 2).out
    assert ("007" in table, "=green" in table) == (True, False)
