"""The structure of the TensorRT int8 graph.

The expected structures are those that NVIDIA Model Optimizer 0.49 gives the same blocks of
ResNet-18 and EfficientNet-B0.
"""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from dgdeploy import workflows
from dgdeploy.export.onnx_utils import map_producers
from dgdeploy.export.trt_compatibility import find_unsupported_quantization
from dgdeploy.quantization.qdq import TENSORRT_SCHEME, find_layers
from dgdeploy.runtime.card import read_engine
from tests.helpers.fake_gpu import no_gpu
from tests.helpers.graphs import evaluate_graph, make_frames, make_graph, write_model
from tests.quantization.graphs import (
    CALIBRATION_BATCHES,
    measure_logit_error,
    quantize_graph,
    quantize_min_max,
    read_initializers,
)


def make_resnet():
    """Return a stem, a block with an identity skip, and a block with a projection skip."""
    body = """
        stem = Conv (x, kernel, bias)
        stem_relu = Relu (stem)
        pool = MaxPool <kernel_shape = [2, 2]> (stem_relu)
        first = Conv (pool, weight0)
        first_relu = Relu (first)
        second = Conv (first_relu, weight1)
        identity_sum = Add (second, pool)
        block = Relu (identity_sum)
        third = Conv (block, weight2)
        third_relu = Relu (third)
        fourth = Conv (third_relu, weight3)
        projection = Conv (block, weight4)
        projection_sum = Add (projection, fourth)
        features = Relu (projection_sum)
    """
    rng = np.random.default_rng(0)
    weights = {f"weight{index}": rng.normal(size=(16, 16, 1, 1)) / 4 for index in range(5)}
    return make_graph(body, bias=rng.normal(size=16), **weights)


def make_inverted_residual(scale_ratio=1):
    body = """
        stem = Conv (x, kernel)
        expanded = Conv (stem, expand)
        gate = Sigmoid (expanded)
        silu = Mul (expanded, gate)
        filtered = Conv <group = 16, pads = [1, 1, 1, 1]> (silu, depthwise)
        projected = Conv (filtered, project)
        features = Add (projected, stem)
    """
    rng = np.random.default_rng(0)
    scales = np.geomspace(1, scale_ratio, 16).reshape(16, 1, 1, 1)
    return make_graph(
        body,
        expand=rng.normal(size=(16, 16, 1, 1)) / 4 * scales,
        depthwise=rng.normal(0.1, 0.2, (16, 1, 3, 3)) / scales,
        project=rng.normal(size=(16, 16, 1, 1)),
    )


def make_overflowing_graph():
    """Return a graph whose first convolution exceeds fp16, and whose last has tiny weights."""
    rng = np.random.default_rng(0)
    filter_scales = np.geomspace(1e-9, 1e-3, 16).reshape(16, 1, 1, 1)
    return make_graph(
        "large = Conv (x, kernel)\n small = Div (large, gain)\n features = Conv (small, tiny)",
        kernel=rng.uniform(0.5, 1, (16, 3, 3, 3)) * 1e4,
        gain=1e3,
        tiny=rng.normal(size=(16, 16, 1, 1)) * filter_scales,
    )


def quantize_for_tensorrt(graph, tolerance=0.99):
    quantized, _ = quantize_graph(graph, TENSORRT_SCHEME, tolerance)
    onnx.checker.check_model(quantized, full_check=True)
    assert find_unsupported_quantization(quantized) is None
    return quantized


def list_quantized_inputs(model):
    """Return the (consumer's output, input index) of each dequantized activation."""
    producers = map_producers(model.graph)
    dequantized_names = {
        node.output[0]
        for node in model.graph.node
        if node.op_type == "DequantizeLinear" and node.input[0] in producers
    }
    return {
        (node.output[0].removesuffix("/fp16"), index)
        for node in model.graph.node
        for index, name in enumerate(node.input)
        if name in dequantized_names
    }


def count_nodes(model, op_type):
    return sum(node.op_type == op_type for node in model.graph.node)


def test_resnet_quantizes_convolution_inputs_skip_connections_and_max_pool():
    quantized = quantize_for_tensorrt(make_resnet())
    convolution_names = ("stem", "first", "second", "third", "fourth", "projection")
    expected = {(name, 0) for name in convolution_names}
    expected |= {("pool", 0), ("identity_sum", 1), ("projection_sum", 0)}
    assert list_quantized_inputs(quantized) == expected
    assert count_nodes(quantized, "QuantizeLinear") == 7  # `pool` and `block` have two consumers


@pytest.mark.parametrize(("scale_ratio", "tolerance"), [(1, 0.99), (300, 0.002)])
def test_inverted_residual_quantizes_skip_connection_and_not_silu(scale_ratio, tolerance):
    quantized = quantize_for_tensorrt(make_inverted_residual(scale_ratio), tolerance)
    expected = {(name, 0) for name in ("stem", "expanded", "filtered", "projected")}
    assert list_quantized_inputs(quantized) == expected | {("features", 1)}
    assert count_nodes(quantized, "QuantizeLinear") == 4
    assert (count_nodes(quantized, "Div") > 0) == (scale_ratio > 1)


def test_remainder_is_fp16_with_casts_only_at_input_and_outputs():
    graph = make_resnet()
    quantized = quantize_for_tensorrt(graph)
    assert (quantized.opset_import[0].version, quantized.ir_version) == (19, 9)
    data_types = {tensor.data_type for tensor in quantized.graph.initializer}
    assert data_types == {TensorProto.FLOAT16, TensorProto.INT8}
    cast_outputs = [node.output[0] for node in quantized.graph.node if node.op_type == "Cast"]
    assert cast_outputs == ["levels", "levels/fp16", "logits", "embedding"]
    assert measure_logit_error(graph, quantized) < 0.05


def test_weights_have_per_channel_scales_and_activations_have_one():
    quantized = quantize_for_tensorrt(make_resnet())
    tensors = read_initializers(quantized)
    producers = map_producers(quantized.graph)
    for node in quantized.graph.node:
        if node.op_type == "Conv":
            activation, weight = (producers[name] for name in node.input[:2])
            assert tensors[activation.input[1]].shape == ()
            assert tensors[weight.input[1]].shape == (16,)
            assert np.abs(tensors[weight.input[0]]).max() == 127


def test_float_layer_reads_shared_dequantized_tensor_without_onnxruntime_workaround():
    graph = make_resnet()
    layers = [layer for layer in find_layers(graph) if layer.node.output[0] != "projection"]
    quantized = quantize_min_max(graph, TENSORRT_SCHEME, CALIBRATION_BATCHES, layers)
    assert ("projection", 0) in list_quantized_inputs(quantized)
    assert count_nodes(quantized, "Max") == 0


def test_overflowing_layer_stays_in_fp32_and_small_scales_stay_positive():
    graph = make_overflowing_graph()
    quantized = quantize_for_tensorrt(graph)
    producers = map_producers(quantized.graph)
    for name in ("large", "features/fp16"):
        assert {producers[name].op_type for name in producers[name].input} == {"DequantizeLinear"}
    images = make_frames(8)
    _, expected = evaluate_graph(graph, images)
    _, actual = evaluate_graph(quantized, images)  # in half precision
    np.testing.assert_allclose(actual, expected, atol=0.03 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("graph", "tolerance"),
    [
        (make_resnet(), 0.99),
        (make_resnet(), 0),
        (make_inverted_residual(scale_ratio=300), 0.002),
        (make_overflowing_graph(), 0.99),
    ],
    ids=["int8", "float fallback", "equalized", "fp32 layer"],
)
def test_real_builder_accepts_graph(graph, tolerance, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    path = write_model(tmp_path / "model.onnx", quantize_for_tensorrt(graph, tolerance), "int8-trt")
    with no_gpu():
        content, _ = read_engine(workflows.build(path, rtx=True).path)
    assert content[1:4] == b"trt"
