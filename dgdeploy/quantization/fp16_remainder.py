"""Conversion to fp16 of everything in a TensorRT int8 graph that is not quantized.

A strongly typed network keeps the types of its ONNX file. With an fp32 remainder, the layers
between int8 kernels would be slower than in the plain fp16 engine.
"""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from dgdeploy.array_types import FloatArray
from dgdeploy.export.graph_edits import align_to_axis, copy_model
from dgdeploy.export.onnx_utils import set_weight
from dgdeploy.quantization.calibration import measure_abs_max
from dgdeploy.quantization.fp16 import convert_nodes, generate_extreme_images, select_fp16_nodes
from dgdeploy.quantization.qdq import INT8_MAX

# The first opset with fp16 scales. It changes the meaning of no opset 18 node.
_OPSET = 19
_IR_VERSION = 9
_QDQ_OPERATORS = ("QuantizeLinear", "DequantizeLinear")


def convert_remainder_to_fp16(
    model: onnx.ModelProto, calibrated_abs_max: Mapping[str, float]
) -> onnx.ModelProto:
    """Convert to fp16 each node of a Q/DQ graph whose values are within its range.

    Args:
        model: The graph, with symmetric int8 Q/DQ nodes. It is not modified.
        calibrated_abs_max: The absolute maximum of the fp32 graph's activations, by name.

    Returns:
        The converted graph, at opset 19. Its outputs stay in fp32.
    """
    abs_max = measure_abs_max(model, generate_extreme_images(model))
    for name in abs_max.keys() & calibrated_abs_max.keys():
        abs_max[name] = max(abs_max[name], calibrated_abs_max[name])
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear":
            abs_max[node.output[0]] = INT8_MAX * abs_max[node.input[1]]

    model = copy_model(model)
    model.ir_version = _IR_VERSION
    for opset in model.opset_import:
        if not opset.domain:
            opset.version = _OPSET
    fp16_mask = select_fp16_nodes(model, abs_max)
    _match_qdq_to_neighbors(model.graph, fp16_mask)
    _round_scales_to_fp16(model.graph, fp16_mask)
    return convert_nodes(model, fp16_mask, set(abs_max))


def _match_qdq_to_neighbors(graph: onnx.GraphProto, fp16_mask: list[bool]) -> None:
    """Give each Q node the precision of its producer, and each DQ node that of its consumers.

    A Cast between them prevents fusion, and before a Q node it can fail the engine's build.
    """
    fp16_outputs = set()
    fp32_inputs = set()
    for node, is_fp16 in zip(graph.node, fp16_mask, strict=True):
        if is_fp16:
            fp16_outputs.update(node.output)
        else:
            fp32_inputs.update(node.input)
    for index, node in enumerate(graph.node):
        if node.op_type == "QuantizeLinear":
            fp16_mask[index] = node.input[0] in fp16_outputs
        elif node.op_type == "DequantizeLinear":
            fp16_mask[index] = node.output[0] not in fp32_inputs


def _round_scales_to_fp16(graph: onnx.GraphProto, fp16_mask: list[bool]) -> None:
    """Round the scales of fp16 nodes up to fp16 values, and requantize the weights to match.

    A small scale would otherwise lose its precision, or become 0, which TensorRT rejects.
    """
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node, is_fp16 in zip(graph.node, fp16_mask, strict=True):
        if not is_fp16 or node.op_type not in _QDQ_OPERATORS:
            continue
        scales = numpy_helper.to_array(tensors[node.input[1]])
        nearest_scales = scales.astype(np.float16)
        next_scales = np.nextafter(nearest_scales, np.float16(np.inf))
        rounded_scales = np.where(nearest_scales < scales, next_scales, nearest_scales)
        set_weight(tensors[node.input[1]], rounded_scales)
        if node.input[0] in tensors:
            _rescale_weights(node, tensors[node.input[0]], scales / rounded_scales)


def _rescale_weights(node: onnx.NodeProto, tensor: onnx.TensorProto, factors: FloatArray) -> None:
    """Multiply the int8 `tensor` that the DQ `node` reads by one factor for each of its scales."""
    weights = numpy_helper.to_array(tensor)
    weights = (weights * align_to_axis(factors, node, weights.ndim)).round().astype(np.int8)
    tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
