"""The emulator computes the function of a TensorRT int8 graph, and is used only if it does."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from dgdeploy.artifacts.reference_set import ReferenceSet
from dgdeploy.evaluation import tensorrt_emulator
from dgdeploy.evaluation.parity import check_parity
from dgdeploy.evaluation.tensorrt_emulator import convert_to_unsigned, has_equivalent_errors
from dgdeploy.export.graph_edits import copy_model
from dgdeploy.quantization.qdq import TENSORRT_SCHEME
from dgdeploy.runtime.backends.onnxruntime_cpu import create_inference_function
from tests.helpers.graphs import make_frames, write_model
from tests.helpers.indexes import make_index
from tests.quantization.graphs import make_conv_chain, quantize_graph
from tests.quantization.test_tensorrt_graph import make_resnet

CLASSES = ("c0", "c1", "c2")


def compute_logits(model, images):
    infer = create_inference_function(model.SerializeToString(), disable_qdq_fusion=True)
    return infer(images).logits


@pytest.mark.parametrize(
    ("graph", "tolerance", "unsigned_count"),
    [(make_resnet(), 0.99, 5), (make_conv_chain(1000, is_depthwise=True), 0.01, 0)],
    ids=["resnet", "equalized"],
)
def test_convert_to_unsigned_keeps_logits_beyond_calibrated_range(graph, tolerance, unsigned_count):
    quantized, _ = quantize_graph(graph, TENSORRT_SCHEME, tolerance)
    converted = copy_model(quantized)
    assert convert_to_unsigned(converted.graph) == unsigned_count
    onnx.checker.check_model(converted, full_check=True)
    images = (make_frames(50, seed=3) > 30).astype(np.uint8) * 255
    expected = compute_logits(quantized, images)
    quantization_error = np.abs(expected - compute_logits(graph, images)).mean()
    assert np.abs(compute_logits(converted, images) - expected).mean() < quantization_error / 4


def test_has_equivalent_errors_rejects_smaller_independent_or_non_finite_errors():
    errors, independent_errors = np.random.default_rng(0).normal(size=(2, 64, 7))
    assert has_equivalent_errors(errors, 0.8 * errors + 0.6 * independent_errors)
    assert not has_equivalent_errors(errors, 0.7 * errors)
    assert not has_equivalent_errors(errors, independent_errors)
    assert not has_equivalent_errors(errors * np.inf, errors)


@pytest.fixture
def check_resnet(tmp_path):
    """Return a function that runs the parity check on a TensorRT int8 file and 1,000 images."""
    pytest.importorskip("openvino")
    graph = make_resnet()
    quantized, _ = quantize_graph(graph, TENSORRT_SCHEME, tolerance=0.99)
    path = write_model(tmp_path / "model.onnx", quantized, "int8-trt", classes=CLASSES)
    images = make_frames(1000, seed=3)

    def read_batches(index, preprocess_config, batch_size):
        for start in range(0, len(index), batch_size):
            yield images[index.file_hash[start : start + batch_size]]

    reference_set = ReferenceSet(
        store=SimpleNamespace(check_origin=lambda name, card: None),
        index=make_index(np.arange(1000) % 3, ["night"] * 1000),
        held_out=("night",),
        logits=compute_logits(graph, images),
        read_batches=read_batches,
    )
    return lambda fast: check_parity(path, reference_set, backend="cpu", fast=fast)


def test_check_parity_names_emulator_and_matches_onnx_runtime(check_resnet):
    expected = check_resnet(fast=False)
    actual = check_resnet(fast=True)
    assert expected.version.startswith("ONNX Runtime")
    assert actual.version.endswith("emulated")
    assert (actual.backend, actual.sha256) == ("cpu", expected.sha256)
    expected_error = expected.domains["night"].logit_error
    assert actual.domains["night"].logit_error == pytest.approx(expected_error, rel=0.25)


def test_check_parity_rejects_emulator_that_differs_from_file(check_resnet, monkeypatch):
    monkeypatch.setattr(tensorrt_emulator, "_INT8_MAX", 20)
    assert check_resnet(fast=True).version.startswith("ONNX Runtime")
