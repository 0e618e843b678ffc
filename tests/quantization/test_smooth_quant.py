import numpy as np

from dgdeploy.quantization.qdq import CPU_SCHEME, find_layers
from dgdeploy.quantization.smooth_quant import apply_smooth_quant
from tests.helpers.graphs import make_frames, make_graph
from tests.quantization.graphs import measure_logit_error, quantize_min_max


def test_smooth_quant_preserves_fp32_output_and_reduces_outlier_error():
    rng = np.random.default_rng(0)
    gain = np.ones(16)
    gain[0] = 300
    body = """
        a = Conv (x, kernel)
        tokens = Transpose <perm = [0, 2, 3, 1]> (a)
        normalized = LayerNormalization (tokens, gain, offset)
        projected = MatMul (normalized, projection)
        features = Transpose <perm = [0, 3, 1, 2]> (projected)
    """
    projection = rng.normal(size=(16, 16)) / gain[:, None]
    graph = make_graph(body, gain=gain, offset=rng.normal(size=16), projection=projection)
    batches = make_frames(32)[:, None]
    smoothed_graph = apply_smooth_quant(graph, batches)
    assert measure_logit_error(graph, smoothed_graph) < 1e-4

    def measure_int8_error(model):
        quantized = quantize_min_max(model, CPU_SCHEME, batches, find_layers(model)[1:])
        return measure_logit_error(graph, quantized)

    assert measure_int8_error(smoothed_graph) < measure_int8_error(graph) / 10
