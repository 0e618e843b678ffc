"""Triton's configuration, and the client example in the docs."""

import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from google.protobuf import text_format
from msgspec.structs import replace
from PIL import Image

from dgdeploy import Classifier
from dgdeploy.export.onnx_utils import save_model
from dgdeploy.export.triton import write_triton_model
from dgdeploy.runtime.card import Calibration, read_card
from tests.helpers.graphs import HEIGHT, WIDTH, make_frames, make_tiny_graph, write_model
from tests.helpers.paths import REPOSITORY_ROOT

DEPLOYMENT_PAGE = REPOSITORY_ROOT / "docs/deployment.md"


@pytest.fixture(scope="module")
def schema():
    """Load `model_config_pb2` alone, because its package imports grpcio."""
    package = find_spec("tritonclient")
    if package is None:
        pytest.skip("needs `pip install --no-deps tritonclient`")
    return runpy.run_path(str(Path(package.origin).parent / "grpc/model_config_pb2.py"))


def write_config(name, precision):
    card = read_card(write_model(Path(name).with_suffix(".onnx"), precision=precision))
    Path(name).touch()
    write_triton_model(Path("served"), Path(name), card, max_batch_size=5, embedding_size=16)
    return Path("served/config.pbtxt").read_text()


@pytest.mark.parametrize(
    ("name", "precision", "expected_accelerators"),
    [
        ("model.onnx", "fp32", {"cuda": {"use_tf32": "0"}}),
        ("model.onnx", "fp16", {"cuda": {"use_tf32": "0"}}),
        ("model.onnx", "int8", {}),
        ("model.plan", "fp16", {}),
    ],
)
def test_triton_config_matches_model_config_schema(schema, name, precision, expected_accelerators):
    config = text_format.Parse(write_config(name, precision), schema["ModelConfig"]())

    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert {
        accelerator.name: dict(accelerator.parameters) for accelerator in accelerators
    } == expected_accelerators
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (5, True)
    (image,) = config.input
    assert (image.data_type, image.dims) == (schema["TYPE_UINT8"], [HEIGHT, WIDTH, 3])
    assert {output.name: output.dims for output in config.output} == {
        "logits": [3],
        "embedding": [16],
    }


def test_triton_config_disables_tf32():
    assert 'key: "use_tf32" value: "0"' in write_config("model.onnx", "fp32")


@pytest.mark.parametrize("margin", [0, 100])
def test_triton_client_example_matches_classifier(monkeypatch, margin):
    path = Path("models/classifier_fp32/1/model.onnx")
    path.parent.mkdir(parents=True)
    calibration = Calibration(id="0", site="site", image_count=1, review_margins=(margin,) * 3)
    card = replace(read_card(write_model(path)), temperature=4.0, calibration=calibration)
    save_model(make_tiny_graph(), card, path)
    Image.fromarray(make_frames(1)[0]).save("frame.jpg")
    package = Mock()
    monkeypatch.setitem(sys.modules, "tritonclient", package)
    monkeypatch.setitem(sys.modules, "tritonclient.http", package.http)
    example = re.search(r"```python\n(.*?)```", DEPLOYMENT_PAGE.read_text("utf-8"), re.DOTALL)[1]
    variables = {}

    with Classifier(path) as classifier:
        response = package.http.InferenceServerClient.return_value.infer.return_value
        response.as_numpy = lambda name: getattr(
            classifier.backend_instance.infer(variables["batch"]), name
        )
        exec(example, variables)
        expected = classifier.predict("frame.jpg").probabilities

    np.testing.assert_allclose(variables["probabilities"], expected, rtol=1e-5)
    assert variables["needs_review"] == (margin > 0)


def test_triton_class_names_are_only_in_labels_file_one_per_line(tmp_path):
    model = write_model(tmp_path / "model.onnx")
    card = replace(read_card(model), classes=('" }] backend: "python', "two\nlines", "äpfel"))
    write_triton_model(tmp_path / "served", model, card, max_batch_size=8, embedding_size=16)
    assert "python" not in (tmp_path / "served/config.pbtxt").read_text()
    labels = (tmp_path / "served/labels.txt").read_text(encoding="utf-8")
    assert labels.splitlines() == [card.classes[0], "two lines", "äpfel"]
