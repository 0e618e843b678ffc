"""Float fallback, on graphs whose sensitive layers are known."""

import numpy as np
import onnx
import pytest

from dgdeploy.export.trt_compatibility import find_unsupported_quantization
from dgdeploy.quantization.accuracy_control import MAX_DRIFT_FRACTION, AccuracyAwareQuantizer
from dgdeploy.quantization.qdq import CPU_SCHEME, TENSORRT_SCHEME, find_layers
from dgdeploy.quantization.weight_rounding import round_kernels
from tests.helpers.graphs import make_graph, make_tiny_graph
from tests.quantization.graphs import (
    CALIBRATION_BATCHES,
    make_conv_chain,
    measure_logit_error,
    quantize_graph,
    quantize_min_max,
    read_initializers,
)


@pytest.mark.parametrize(
    "scheme", [CPU_SCHEME, TENSORRT_SCHEME], ids=lambda scheme: scheme.precision
)
def test_quantizer_keeps_only_sensitive_layers_in_float(scheme):
    _, report = quantize_graph(make_conv_chain(), scheme)
    assert report.float_layers == []

    graph = make_conv_chain(scale_ratio=1000)
    quantized, report = quantize_graph(graph, scheme)
    assert "depthwise" in report.float_layers
    assert set(report.float_layers) <= {"kernel", "depthwise"}
    assert report.drift <= MAX_DRIFT_FRACTION * 0.01
    baseline = quantize_min_max(graph, scheme, CALIBRATION_BATCHES, find_layers(graph))
    assert measure_logit_error(graph, quantized) < measure_logit_error(graph, baseline) / 10
    onnx.checker.check_model(quantized, full_check=True)
    if scheme is TENSORRT_SCHEME:
        assert find_unsupported_quantization(quantized) is None


def test_quantizer_follows_tolerance_and_keeps_one_int8_layer():
    graph = make_conv_chain(scale_ratio=1000)
    _, report = quantize_graph(graph, tolerance=0.99)
    assert report.float_layers == []
    quantized, report = quantize_graph(graph, tolerance=0)
    assert len(report.float_layers) == 3
    assert report.layer_count == 4
    assert "QuantizeLinear" in {node.op_type for node in quantized.graph.node}


def test_quantizer_skips_ranges_wider_than_best_insufficient_one(monkeypatch):
    quantizer = AccuracyAwareQuantizer(
        make_tiny_graph(), CALIBRATION_BATCHES, CALIBRATION_BATCHES, temperature=1, tolerance=0.01
    )
    drifts = iter([0.3, 0.1, 0.2, 0.4, 0.5])  # three candidates for CPUs, then two for TensorRT
    monkeypatch.setattr(quantizer, "_measure_drift", lambda candidate, layers: next(drifts))
    assert quantizer.build_quantized_model(CPU_SCHEME)[1].drift == 0.1
    assert quantizer.build_quantized_model(TENSORRT_SCHEME)[1].drift == 0.4


def test_quantizer_stores_sum_preserving_rounding():
    graph = make_tiny_graph()
    quantized, _ = quantize_graph(graph, tolerance=0.99)
    tensors = read_initializers(quantized)
    actual = tensors["kernel_quantized"] * tensors["kernel_scale"].reshape(-1, 1, 1, 1)
    expected = round_kernels(read_initializers(graph)["kernel"], 64)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_quantizer_writes_file_smaller_than_fp16_if_large_layers_stay_in_float():
    rng = np.random.default_rng(0)
    graph = make_graph(
        "a = Conv (x, kernel)\n b = Conv (a, expand)\n c = Relu (b)\n features = Conv (c, reduce)",
        expand=rng.normal(size=(256, 16, 3, 3)) / 12,
        reduce=rng.normal(size=(16, 256, 3, 3)) / 48,
    )
    quantized, report = quantize_graph(graph, tolerance=0)
    assert {"expand", "reduce"} & set(report.float_layers)
    assert quantized.ByteSize() < 0.52 * graph.ByteSize()
    assert measure_logit_error(graph, quantized) < 0.02
