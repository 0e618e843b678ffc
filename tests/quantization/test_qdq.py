import onnx
import onnxruntime

from dgdeploy.quantization.qdq import CPU_SCHEME, find_layers
from tests.helpers.graphs import make_frames
from tests.quantization.graphs import make_conv_chain, quantize_min_max


def test_quantize_model_keeps_float_layer_between_int8_layers_after_loading():
    graph = make_conv_chain()
    layers = [layer for layer in find_layers(graph) if layer.node.input[1] != "third"]
    quantized = quantize_min_max(graph, CPU_SCHEME, [make_frames(8)], layers)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "loaded.onnx"
    onnxruntime.InferenceSession(quantized.SerializeToString(), options)
    op_types = [node.op_type for node in onnx.load("loaded.onnx").graph.node]
    assert op_types.count("QLinearConv") == 3
