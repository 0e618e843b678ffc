"""Q/DQ insertion with ONNX Runtime's quantizer, in one scheme for CPUs and one for TensorRT."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.onnx_model import ONNXModel
from onnxruntime.quantization.quant_utils import add_infer_metadata

from dgdeploy.export.onnx_utils import WEIGHTED_OPERATORS, find_last_layer
from dgdeploy.runtime.card import LOGITS_NAME, Precision

Ranges = dict[str, tuple[float, float]]
"""The minimum and maximum of each activation, by tensor name."""

INT8_MAX = 127
# An operator type with no more than this fraction of the MACs, such as a ViT's single
# convolution, stays in float.
_MIN_OPERATOR_MAC_FRACTION = 0.1


class QuantizationScheme(NamedTuple):
    """The int8 format that one type of runtime requires."""

    precision: Precision
    max_quantized_weight: int
    """The largest magnitude of a quantized weight."""
    has_signed_activations: bool
    intermediate_operators: tuple[str, ...]
    """The operators between convolutions that also run in int8.

    If it is empty, the outputs of weighted layers are not quantized.
    """

    @property
    def is_for_tensorrt(self) -> bool:
        """Whether the graph is built into a TensorRT engine, and not deployed on a CPU."""
        return self.precision == "int8-trt"


# CPUs are fastest with uint8 activations and int8 weights. The weights use 7 bits, because with 8
# the sums saturate on x86 processors without VNNI.
CPU_SCHEME = QuantizationScheme(
    precision="int8",
    max_quantized_weight=64,
    has_signed_activations=False,
    intermediate_operators=("Relu", "Clip", "MaxPool", "Add"),
)
# TensorRT fuses each layer with the following addition and activation, which a quantized output
# would prevent. It supports only symmetric ranges and float biases.
TENSORRT_SCHEME = QuantizationScheme(
    precision="int8-trt",
    max_quantized_weight=INT8_MAX,
    has_signed_activations=True,
    intermediate_operators=(),
)


class Layer(NamedTuple):
    """A weighted node and the unweighted nodes that follow it."""

    node: onnx.NodeProto
    node_names: list[str]
    """The names of `node` and of the nodes up to the next layer."""
    mac_count: int
    """The multiply-accumulate operations of `node` per image."""


def find_layers(model: onnx.ModelProto) -> list[Layer]:
    """Return the quantizable layers in graph order.

    The head is excluded, because it is cheap and sensitive to quantization error. Products of two
    activations, as in attention, are excluded too.
    """
    graph = onnx.shape_inference.infer_shapes(model).graph
    head = find_last_layer(graph, LOGITS_NAME)
    weight_shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    dimensions = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    layers: list[Layer] = []
    for node in graph.node:
        if head and node.output == head.output:
            break
        if node.op_type not in WEIGHTED_OPERATORS:
            if layers:
                layers[-1].node_names.append(node.name)
        elif node.input[1] in weight_shapes:
            shape = [dimension.dim_value or 1 for dimension in dimensions.get(node.output[0], ())]
            position_count = math.prod(shape[2:] if node.op_type == "Conv" else shape[1:-1])
            mac_count = position_count * math.prod(weight_shapes[node.input[1]])
            layers.append(Layer(node, [node.name], mac_count))

    operator_mac_counts = Counter[str]()
    for layer in layers:
        operator_mac_counts[layer.node.op_type] += layer.mac_count
    min_mac_count = _MIN_OPERATOR_MAC_FRACTION * operator_mac_counts.total()
    return [layer for layer in layers if operator_mac_counts[layer.node.op_type] > min_mac_count]


def quantize_model(
    model: onnx.ModelProto,
    scheme: QuantizationScheme,
    ranges: Ranges,
    layers: Collection[Layer],
    skipped_node_names: Collection[str] = (),
) -> onnx.ModelProto:
    """Insert the Q/DQ nodes of `layers`.

    Args:
        model: The fp32 graph. It is not modified.
        scheme: The int8 format.
        ranges: The range of every activation.
        layers: The layers that run in int8.
        skipped_node_names: The nodes of `layers` whose inputs and weights the caller quantizes.

    Returns:
        The quantized graph, with an fp32 remainder.
    """
    weighted_operators = sorted({layer.node.op_type for layer in layers})
    quantized_operators = list(weighted_operators)
    # The residual stream of a model with LayerNorm has outliers that 8 bits cannot represent.
    has_layer_norm = any(node.op_type == "LayerNormalization" for node in model.graph.node)
    if "Conv" in weighted_operators and not has_layer_norm:
        quantized_operators.extend(scheme.intermediate_operators)
    # Only a convolution that is fused into an int8 kernel needs a quantized output.
    float_output_operators = [
        op_type
        for op_type in weighted_operators
        if op_type != "Conv" or not scheme.intermediate_operators
    ]
    selected_names = {name for layer in layers for name in layer.node_names}
    selected_names.difference_update(skipped_node_names)
    excluded_names = [node.name for node in model.graph.node if node.name not in selected_names]
    tensor_ranges = {
        name: (np.array(minimum, np.float32), np.array(maximum, np.float32))
        for name, (minimum, maximum) in ranges.items()
    }
    inferred_model = onnx.shape_inference.infer_shapes(model)
    add_infer_metadata(inferred_model)  # otherwise the quantizer infers again, through a file
    with _suppress_log_warnings():
        quantizer = QDQQuantizer(
            inferred_model,
            per_channel=True,
            reduce_range=scheme.max_quantized_weight < INT8_MAX,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QInt8 if scheme.has_signed_activations else QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, tensor_ranges),
            nodes_to_quantize=[],
            nodes_to_exclude=excluded_names,
            op_types_to_quantize=quantized_operators,
            extra_options={
                "ActivationSymmetric": scheme.has_signed_activations,
                "WeightSymmetric": True,
                "QuantizeBias": not scheme.has_signed_activations,
                "OpTypesToExcludeOutputQuantization": float_output_operators,
            },
        )
        if scheme.is_for_tensorrt and not has_layer_norm:
            for name in find_fusion_inputs(model.graph, layers):
                quantizer.quantize_activation_tensor(name)
        quantized_model: onnx.ModelProto = quantizer.quantize_model()
    ONNXModel(quantized_model).topological_sort()  # the quantizer appends its nodes
    if not scheme.is_for_tensorrt:
        _prevent_load_time_quantization(quantized_model.graph)
    return quantized_model


def find_fusion_inputs(graph: onnx.GraphProto, layers: Collection[Layer]) -> list[str]:
    """Return the tensors that TensorRT needs in int8, in addition to the inputs of `layers`.

    It fuses a convolution with its residual Add only if the skip connection is quantized. It runs
    a MaxPool in int8, and so the convolution before it with an int8 output, only if the input of
    the MaxPool is quantized.
    """
    convolutions = [layer.node for layer in layers if layer.node.op_type == "Conv"]
    input_names = {node.input[0] for node in convolutions}
    output_names = {node.output[0] for node in convolutions}
    depths = {value.name: 0 for value in graph.input}  # constants have no depth
    names = []
    for node in graph.node:
        input_depths = [depths[name] for name in node.input if name in depths]
        if input_depths:
            depths.update(dict.fromkeys(node.output, max(input_depths) + 1))
        if node.op_type == "Add" and len(input_depths) == 2:
            skip_name, branch_name = sorted(node.input, key=depths.__getitem__)
            if branch_name in output_names:
                names.append(skip_name)
        elif node.op_type == "MaxPool" and node.output[0] in input_names:
            names.append(node.input[0])
    return names


def _prevent_load_time_quantization(graph: onnx.GraphProto) -> None:
    """Insert the no-op Max(x, x) before each float layer whose input is dequantized.

    Otherwise ONNX Runtime's WeightBiasQuantization pass quantizes that layer's weights when it
    loads the graph, with one scale for all channels.
    """
    dequantized_names = {
        node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"
    }
    affected_nodes = [
        (index, node)
        for index, node in enumerate(graph.node)
        if node.op_type in ("Conv", "Gemm")
        and node.input[0] in dequantized_names
        and node.input[1] not in dequantized_names
    ]
    for index, node in reversed(affected_nodes):
        input_name = node.input[0]
        no_op_name = f"{node.output[0]}/input"
        node.input[0] = no_op_name
        graph.node.insert(index, helper.make_node("Max", [input_name, input_name], [no_op_name]))


@contextmanager
def _suppress_log_warnings() -> Iterator[None]:
    """Hide the quantizer's root-logger advice about preprocessing that the exporter has done."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(previous_level)
