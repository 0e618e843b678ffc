import logging

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from dgdeploy.quantization import fp16
from dgdeploy.quantization.calibration import measure_abs_max
from dgdeploy.quantization.fp16 import to_fp16
from tests.helpers.graphs import evaluate_graph, make_frames, make_graph, make_tiny_graph

DARK_BATCH = make_frames(8) // 16
BRIGHT_BATCH = 255 - DARK_BATCH
INPUT_CAST_NAME = make_tiny_graph().graph.node[0].output[0]


def infer_output_types(model):
    """Return the element type of each original node's output, by its original name."""
    onnx.checker.check_model(model, full_check=True)
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    element_types = {
        value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)
    }
    return {
        node.output[0].removesuffix("/fp16"): element_types[node.output[0]]
        for node in graph.node
        if not node.name.endswith("/cast")
    }


def list_fp32_outputs(model):
    output_types = infer_output_types(model)
    return [name for name in output_types if output_types[name] == TensorProto.FLOAT]


def assert_outputs_close(fp16_model, fp32_model, batch):
    actual_outputs = evaluate_graph(fp16_model, batch)
    expected_outputs = evaluate_graph(fp32_model, batch)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())


def make_overflowing_graph():
    """Return a graph that reaches 1e5 on bright images, and a few thousand on dark ones."""
    return make_graph(
        """
        summed = Conv (x, kernel)
        large = Mul (summed, gain)
        rectified = Relu (large)
        small = Div (rectified, gain)
        features = Relu (small)
        """,
        kernel=np.random.default_rng(0).uniform(0.5, 1, (16, 3, 3, 3)),
        gain=5000,
    )


def test_to_fp16_converts_all_nodes_in_range_without_modifying_input():
    fp32_model = make_tiny_graph()
    fp16_model = to_fp16(fp32_model, [DARK_BATCH])
    assert fp32_model == make_tiny_graph()
    assert list_fp32_outputs(fp16_model) == [INPUT_CAST_NAME]
    assert {tensor.data_type for tensor in fp16_model.graph.initializer} == {TensorProto.FLOAT16}
    assert_outputs_close(fp16_model, fp32_model, make_frames(8))


def test_to_fp16_prevents_overflow_absent_from_calibration_images(caplog, monkeypatch):
    monkeypatch.setattr(fp16.logger, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, fp16.logger.name)
    fp32_model = make_overflowing_graph()
    assert measure_abs_max(fp32_model, [DARK_BATCH])["large"] < 65504 / fp16.OVERFLOW_MARGIN
    fp16_model = to_fp16(fp32_model, [DARK_BATCH])
    assert list_fp32_outputs(fp16_model) == [INPUT_CAST_NAME, "large", "rectified", "small"]
    assert "3 of 10 operations stay in fp32" in caplog.text
    assert_outputs_close(fp16_model, fp32_model, BRIGHT_BATCH)

    monkeypatch.setattr(fp16, "OVERFLOW_MARGIN", 1e-9)  # disables the range check
    logits, _ = evaluate_graph(to_fp16(fp32_model, [DARK_BATCH]), BRIGHT_BATCH)
    assert not np.isfinite(logits).any()


def test_to_fp16_prevents_overflow_seen_only_on_calibration_images():
    """A white image does not overflow, because green and blue inhibit the kernel."""
    kernel = np.tile(np.reshape([1.0, -4, -4], (1, 3, 1, 1)), (16, 1, 8, 12))
    body = "summed = Conv (x, kernel)\n red = Relu (summed)\n features = Mul (red, gain)"
    fp32_model = make_graph(body, kernel=kernel, gain=1000, head=np.eye(3, 16))
    red_batch = np.full_like(make_frames(1), [255, 0, 0])
    output_types = infer_output_types(to_fp16(fp32_model, [DARK_BATCH]))
    assert output_types["features"] == TensorProto.FLOAT16
    assert_outputs_close(to_fp16(fp32_model, [red_batch, DARK_BATCH]), fp32_model, red_batch)


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("features = LayerNormalization (scaled, ramp)", {"gain": 100, "ramp": np.arange(10)}),
        ("features = Mul (scaled, epsilon)", {"gain": 1, "epsilon": 1e-9}),
        ("features = Max (scaled, floor)", {"gain": 1, "floor": -1e9}),
        ('features = Resize (scaled, "", scales)', {"gain": 1, "scales": [1, 1, 2, 2]}),
    ],
    ids=["internal square", "weight underflow", "weight overflow", "fp32-only input"],
)
def test_to_fp16_keeps_unrepresentable_node_in_fp32(body, weights):
    fp32_model = make_graph(
        f"summed = Conv (x, kernel)\n scaled = Mul (summed, gain)\n {body}", **weights
    )
    fp16_model = to_fp16(fp32_model, [DARK_BATCH])
    output_types = infer_output_types(fp16_model)
    assert output_types["scaled"] == TensorProto.FLOAT16
    assert output_types["features"] == TensorProto.FLOAT
    assert_outputs_close(fp16_model, fp32_model, make_frames(4))


@pytest.mark.parametrize("seed", range(10))
def test_to_fp16_returns_valid_equivalent_graph_for_any_precision_mix(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(fp16, "_is_in_fp16_range", lambda *_: rng.random() < 0.5)
    body = """
        a = Conv (x, kernel)
        b = Mul (a, gain)
        c = Add (a, b)
        d = Mul (c, gain)
        features = Add (d, a)
    """
    fp32_model = make_graph(body, gain=0.7)
    fp16_model = to_fp16(fp32_model, [DARK_BATCH])
    assert set(infer_output_types(fp16_model)) == set(infer_output_types(fp32_model))
    assert_outputs_close(fp16_model, fp32_model, make_frames(2))
