"""Graphs and measurements that the quantization tests share."""

import numpy as np
from onnx import numpy_helper

from dgdeploy.quantization.accuracy_control import AccuracyAwareQuantizer
from dgdeploy.quantization.calibration import collect_activation_statistics
from dgdeploy.quantization.qdq import CPU_SCHEME, quantize_model
from dgdeploy.runtime.backends.onnxruntime_cpu import create_inference_function
from tests.helpers.graphs import evaluate_graph, make_frames, make_graph

CALIBRATION_BATCHES = make_frames(64)[:, None]
VALIDATION_BATCHES = make_frames(64, seed=1)[:, None]


def make_conv_chain(scale_ratio=1.0, is_depthwise=False, activation="Relu"):
    """Return a graph of four convolutions.

    The channels between the first two differ in scale by up to `scale_ratio`, as around a
    MobileNet's depthwise layers. The second filters each channel separately, but unless
    `is_depthwise` is true it is stored as a dense convolution, which is not equalized.
    """
    rng = np.random.default_rng(1)
    scales = np.geomspace(1, scale_ratio, 16).reshape(16, 1, 1, 1)
    kernel = rng.normal(size=(16, 3, 3, 3)) * scales
    depthwise = rng.normal(0.1, 0.2, (16, 1, 3, 3)) / scales
    if not is_depthwise:
        depthwise = depthwise * np.eye(16).reshape(16, 16, 1, 1)
    body = f"""
        a = Conv (x, kernel)
        b = {activation} (a)
        c = Conv <group = {16 if is_depthwise else 1}, pads = [1, 1, 1, 1]> (b, depthwise)
        d = Relu (c)
        e = Conv (d, third)
        f = Relu (e)
        g = Conv (f, fourth)
        features = Relu (g)
    """
    return make_graph(
        body,
        kernel=kernel,
        depthwise=depthwise,
        third=rng.normal(size=(16, 16, 1, 1)) / 4,
        fourth=rng.normal(size=(16, 16, 1, 1)) / 4,
    )


def quantize_min_max(graph, scheme, batches, layers):
    """Quantize `layers` with unclipped ranges and no accuracy control."""
    ranges = collect_activation_statistics(graph, batches).compute_ranges()
    return quantize_model(graph, scheme, ranges, layers)


def measure_logit_error(reference_graph, graph):
    images = make_frames(200, seed=2)
    logits = create_inference_function(graph.SerializeToString())(images).logits
    return np.abs(logits - evaluate_graph(reference_graph, images)[0]).mean()


def quantize_graph(graph, scheme=CPU_SCHEME, tolerance=0.01):
    quantizer = AccuracyAwareQuantizer(
        graph, CALIBRATION_BATCHES, VALIDATION_BATCHES, temperature=1, tolerance=tolerance
    )
    return quantizer.build_quantized_model(scheme)


def read_initializers(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
