"""Class names and input conventions in other tools' metadata."""

import json
from pathlib import Path

import numpy as np
import pytest

from dgdeploy.data.normalization import BYTE_RANGE, IMAGENET, SIGNED_RANGE, UNIT_RANGE
from dgdeploy.export import import_metadata


@pytest.mark.parametrize(
    "metadata",
    [
        {"names": "{1: 'a b', 0: 'c'}"},
        {"id2label": '{"0": "c", "1": "a b"}'},
        {"class_to_idx": {"a b": 1, "c": 0}},
        {"labels": "c, a b"},
        {"Classes": "c\na b\n"},
        {"id2label": {0: "LABEL_0", 1: "LABEL_1"}, "class_names": '["c", "a b"]'},
    ],
)
def test_metadata_gives_class_names(metadata):
    metadata = import_metadata.collect_metadata(Path("net.onnx"), metadata)
    assert import_metadata.parse_class_names(metadata) == ["c", "a b"]


def test_metadata_includes_hugging_face_files():
    Path("config.json").write_text(json.dumps({"id2label": {"1": "a", "0": "b"}}))
    config = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    Path("preprocessor_config.json").write_text(json.dumps(config))
    metadata = import_metadata.collect_metadata(Path("net.onnx"), {})
    assert import_metadata.parse_class_names(metadata) == ["b", "a"]
    assert import_metadata.parse_normalization(metadata) == SIGNED_RANGE


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"author": "Ultralytics"}, UNIT_RANGE),
        ({"image.nominalpixelrange": "NominalRange_0_255"}, BYTE_RANGE),
        (
            {
                "model_info mean_values": "123.675 116.28 103.53",
                "model_info scale_values": "58.395 57.12 57.375",
            },
            IMAGENET,
        ),
    ],
)
def test_metadata_gives_normalization(metadata, expected):
    np.testing.assert_allclose(import_metadata.parse_normalization(metadata)[:2], expected[:2])
