"""Equalized convolutions: their accuracy, and how each runtime executes them."""

import numpy as np
import onnx
import onnxruntime
import pytest

from dgdeploy.quantization.equalization import find_equalizable_layers
from dgdeploy.quantization.qdq import CPU_SCHEME, TENSORRT_SCHEME, find_layers
from dgdeploy.runtime.backends.onnxruntime_cpu import create_inference_function
from dgdeploy.runtime.backends.openvino import OPTIONS, OpenVinoBackend, import_openvino
from tests.helpers.graphs import HEIGHT, WIDTH, make_frames, make_graph
from tests.quantization.graphs import (
    CALIBRATION_BATCHES,
    make_conv_chain,
    measure_logit_error,
    quantize_graph,
    quantize_min_max,
)


def make_mobile_chain(activation="HardSwish"):
    return make_conv_chain(scale_ratio=300, is_depthwise=True, activation=activation)


@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
@pytest.mark.parametrize(
    "scheme", [CPU_SCHEME, TENSORRT_SCHEME], ids=lambda scheme: scheme.precision
)
def test_quantizer_keeps_unequal_channels_in_int8(scheme, activation):
    graph = make_mobile_chain(activation)
    quantized, report = quantize_graph(graph, scheme)
    onnx.checker.check_model(quantized, full_check=True)
    assert report.float_layers == []
    baseline = quantize_min_max(graph, scheme, CALIBRATION_BATCHES, find_layers(graph))
    assert measure_logit_error(graph, quantized) < measure_logit_error(graph, baseline) / 5


def test_find_equalizable_layers_requires_depthwise_convolution():
    for is_depthwise, expected_count in ((False, 0), (True, 4)):
        graph = make_conv_chain(is_depthwise=is_depthwise)
        assert len(find_equalizable_layers(graph, find_layers(graph))) == expected_count


def test_quantizer_prefers_unequalized_graph_within_drift_limit():
    quantized, _ = quantize_graph(make_mobile_chain("Relu"), tolerance=0.99)
    assert "Div" not in {node.op_type for node in quantized.graph.node}


def test_onnxruntime_folds_equalized_weights_and_does_not_quantize_them_again():
    rng = np.random.default_rng(0)
    scales = np.geomspace(1, 300, 16).reshape(16, 1, 1, 1)
    graph = make_graph(
        "a = Conv (x, kernel)\n features = Conv <group = 16> (a, depthwise)",
        kernel=rng.normal(size=(16, 3, 3, 3)) * scales,
        depthwise=rng.normal(0.1, 0.2, (16, 1, 3, 3)) / scales,
    )
    quantized, report = quantize_graph(graph)
    assert report.float_layers == []
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "loaded.onnx"
    onnxruntime.InferenceSession(quantized.SerializeToString(), options)
    loaded_graph = onnx.load("loaded.onnx").graph
    constant_names = {tensor.name for tensor in loaded_graph.initializer}
    convolutions = [node for node in loaded_graph.node if node.op_type.endswith("Conv")]
    assert [node.op_type for node in convolutions] == ["Conv", "Conv"]
    assert all(node.input[1] in constant_names for node in convolutions)


@pytest.mark.skipif(bool(OpenVinoBackend.get_unavailable_reason()), reason="needs OpenVINO")
def test_openvino_runs_equalized_convolutions_in_int8():
    content = quantize_graph(make_mobile_chain())[0].SerializeToString()
    core = import_openvino().Core()
    core.set_property({"FORCE_TBB_TERMINATE": True})  # other tests fork
    model = core.read_model(content)
    model.reshape([16, HEIGHT, WIDTH, 3])
    compiled_model = core.compile_model(model, "CPU", {**OPTIONS, "INFERENCE_NUM_THREADS": 1})
    operations = [node.get_rt_info() for node in compiled_model.get_runtime_model().get_ops()]
    precisions = [
        operation["runtimePrecision"].astype(str)
        for operation in operations
        if operation["layerType"].astype(str) == "Convolution"
    ]
    assert precisions == ["u8"] * 4

    images = make_frames(16, seed=3)
    expected = create_inference_function(content)(images).logits
    actual = compiled_model(images)["logits"]
    np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())
