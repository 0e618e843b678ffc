"""Per-channel equalization of convolution inputs, for networks with depthwise convolutions.

An int8 activation has one scale, but the channels of a mobile network differ in range by orders of
magnitude. Dividing each channel by a constant, and multiplying the weights that read it by the
same constant, leaves the fp32 output unchanged. The division is a node of its own, because it does
not commute with SiLU or HardSwish. OpenVINO fuses it into the preceding convolution.

Only the inputs of these convolutions are quantized. A quantized output would separate a
convolution from its activation, which is slower on OpenVINO and adds a second rounding error.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from dgdeploy.array_types import FloatArray
from dgdeploy.export.graph_edits import (
    add_initializer,
    copy_model,
    remove_initializers,
    replace_nodes,
)
from dgdeploy.export.onnx_utils import count_consumers
from dgdeploy.quantization.calibration import ChannelStatistics
from dgdeploy.quantization.qdq import INT8_MAX, Layer, QuantizationScheme
from dgdeploy.quantization.weight_rounding import (
    compute_weight_scales,
    estimate_output_errors,
    expand_to_filters,
    round_kernels,
    round_with_error_feedback,
)

# The exponent of a channel's range in its divisor. A depthwise filter has its own scale, so it
# absorbs any divisor. Other filters share a scale between input channels, and lose resolution.
_DEPTHWISE_STRENGTH = 1.0
_DENSE_STRENGTH = 0.5
# A channel that is nearly constant during calibration may vary more in an unseen domain.
_MIN_FRACTION_OF_MEDIAN_RANGE = 1 / 16
_MIN_RANGE = 1e-6
_UINT8_MAX = 255


class EqualizedConvolution(NamedTuple):
    """The parameters of an int8 convolution with an equalized input."""

    divisors: FloatArray
    """The divisor of each input channel, at most 1."""
    input_scale: float
    input_zero_point: int
    weights: NDArray[np.int8]
    weight_scales: FloatArray
    bias: FloatArray


def find_equalizable_layers(model: onnx.ModelProto, layers: list[Layer]) -> list[Layer]:
    """Return the 2D convolutions in `layers` that have constant, unshared parameters.

    The result is empty if none is depthwise. Other networks quantize well without equalization,
    and ONNX Runtime has no int8 kernel for an equalized convolution.
    """
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    use_counts = count_consumers(model.graph)
    convolutions = []
    for layer in layers:
        node = layer.node
        parameter_names = [name for name in node.input[1:] if name]
        if node.op_type != "Conv" or len(shapes[node.input[1]]) != 4:
            continue
        if use_counts[node.input[1]] == 1 and all(name in shapes for name in parameter_names):
            convolutions.append(layer)
    if any(shapes[layer.node.input[1]][1] == 1 for layer in convolutions):
        return convolutions
    return []


def equalize_convolutions(
    model: onnx.ModelProto,
    layers: list[Layer],
    statistics: Mapping[str, ChannelStatistics],
    scheme: QuantizationScheme,
) -> dict[str, EqualizedConvolution]:
    """Compute the int8 parameters of `layers`.

    Args:
        model: The fp32 graph.
        layers: Some of the result of `find_equalizable_layers`.
        statistics: The statistics of each layer's input, by tensor name.
        scheme: The int8 format.

    Returns:
        The parameters by node name.
    """
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    convolutions = {}
    for layer in layers:
        input_name, weight_name, *bias_names = (name for name in layer.node.input if name)
        weights = numpy_helper.to_array(tensors[weight_name])
        bias = np.zeros(len(weights), np.float32)
        if bias_names:
            bias = numpy_helper.to_array(tensors[bias_names[0]])
        convolutions[layer.node.name] = _equalize_convolution(
            weights, bias, statistics[input_name], scheme
        )
    return convolutions


def _equalize_convolution(
    weights: FloatArray, bias: FloatArray, statistics: ChannelStatistics, scheme: QuantizationScheme
) -> EqualizedConvolution:
    is_depthwise = weights.shape[1] == 1
    minima = statistics.minima.clip(max=0)
    maxima = statistics.maxima.clip(min=0)
    ranges = np.maximum(maxima, -minima) if scheme.has_signed_activations else maxima - minima
    ranges = ranges.clip(min=max(_MIN_FRACTION_OF_MEDIAN_RANGE * np.median(ranges), _MIN_RANGE))
    strength = _DEPTHWISE_STRENGTH if is_depthwise else _DENSE_STRENGTH
    divisors = (ranges / ranges.max()) ** strength

    minimum = float((minima / divisors).min())
    maximum = float((maxima / divisors).max())
    if scheme.has_signed_activations:
        input_scale = max(maximum, -minimum, _MIN_RANGE) / INT8_MAX
        input_zero_point = 0
    else:
        input_scale = max(maximum - minimum, _MIN_RANGE) / _UINT8_MAX
        input_zero_point = round(-minimum / input_scale)

    weights = weights * expand_to_filters(divisors, weights)[:, :, None, None]
    # A depthwise kernel does not add the products of two channels, so it cannot saturate.
    max_quantized_weight = INT8_MAX if is_depthwise else scheme.max_quantized_weight
    weight_scales = compute_weight_scales(weights, max_quantized_weight)
    covariance = statistics.compute_covariance()
    if covariance is not None and weights.shape[1:] == (len(divisors), 1, 1):
        rounded_weights = round_with_error_feedback(
            weights, max_quantized_weight, covariance / np.outer(divisors, divisors)
        )
    else:
        rounded_weights = round_kernels(weights, max_quantized_weight)
    output_errors = estimate_output_errors(rounded_weights - weights, statistics.means / divisors)
    return EqualizedConvolution(
        divisors=divisors,
        input_scale=input_scale,
        input_zero_point=input_zero_point,
        weights=(rounded_weights / weight_scales).round().astype(np.int8),
        weight_scales=weight_scales,
        bias=bias - output_errors,
    )


def insert_equalized_convolutions(
    model: onnx.ModelProto,
    convolutions: Mapping[str, EqualizedConvolution],
    scheme: QuantizationScheme,
) -> onnx.ModelProto:
    """Return a copy of `model` in which the nodes named in `convolutions` are in int8."""
    quantized_model = copy_model(model)
    graph = quantized_model.graph
    nodes = []
    replaced_names: set[str] = set()
    for node in graph.node:
        if convolution := convolutions.get(node.name):
            replaced_names.update(node.input[1:])
            prefix = node.input[1]
            input_nodes = _make_input_nodes(graph, node.input[0], prefix, convolution, scheme)
            weight_nodes = _make_weight_nodes(graph, prefix, convolution, scheme)
            bias_name = add_initializer(graph, f"{prefix}/bias", np.float32(convolution.bias))
            node.input[:] = [input_nodes[-1].output[0], weight_nodes[-1].output[0], bias_name]
            nodes += input_nodes + weight_nodes
        nodes.append(node)
    replace_nodes(graph, nodes)
    remove_initializers(graph, replaced_names)
    return quantized_model


def _make_input_nodes(
    graph: onnx.GraphProto,
    input_name: str,
    prefix: str,
    convolution: EqualizedConvolution,
    scheme: QuantizationScheme,
) -> list[onnx.NodeProto]:
    """Return Div, QuantizeLinear and DequantizeLinear, and add their constants to `graph`."""
    dtype = np.int8 if scheme.has_signed_activations else np.uint8
    divisors = convolution.divisors.astype(np.float32).reshape(1, -1, 1, 1)
    divisor_name = add_initializer(graph, f"{prefix}/divisors", divisors)
    parameters = [
        add_initializer(graph, f"{prefix}/input_scale", np.float32(convolution.input_scale)),
        add_initializer(graph, f"{prefix}/input_zero_point", dtype(convolution.input_zero_point)),
    ]
    equalized_name = f"{prefix}/equalized_input"
    quantized_name = f"{prefix}/quantized_input"
    return [
        # ONNX Runtime would fold a Mul into the preceding convolution. With a quantized output,
        # that convolution's weights would be quantized again at load, with a single scale.
        _make_node("Div", [input_name, divisor_name], equalized_name),
        _make_node("QuantizeLinear", [equalized_name, *parameters], quantized_name),
        _make_node("DequantizeLinear", [quantized_name, *parameters], f"{prefix}/input"),
    ]


def _make_weight_nodes(
    graph: onnx.GraphProto,
    prefix: str,
    convolution: EqualizedConvolution,
    scheme: QuantizationScheme,
) -> list[onnx.NodeProto]:
    """Return the nodes that dequantize the weights, and add their constants to `graph`."""
    weight_name = add_initializer(graph, f"{prefix}/quantized", convolution.weights)
    scales = convolution.weight_scales.astype(np.float32)
    output_name = f"{prefix}/dequantized"
    if scheme.is_for_tensorrt:
        parameters = [
            add_initializer(graph, f"{prefix}/scale", scales.ravel()),
            add_initializer(graph, f"{prefix}/zero_point", np.zeros(len(scales), np.int8)),
        ]
        return [_make_node("DequantizeLinear", [weight_name, *parameters], output_name, axis=0)]
    # OpenVINO reads Cast and Mul as int8 weights. ONNX Runtime computes this convolution in float,
    # and folds them at load, whereas it would run a DequantizeLinear for every image.
    cast_name = f"{prefix}/cast"
    scale_name = add_initializer(graph, f"{prefix}/scale", scales)
    return [
        _make_node("Cast", [weight_name], cast_name, to=TensorProto.FLOAT),
        _make_node("Mul", [cast_name, scale_name], output_name),
    ]


def _make_node(
    op_type: str, input_names: list[str], output_name: str, **attributes: int
) -> onnx.NodeProto:
    node = helper.make_node(op_type, input_names, [output_name], name=output_name)
    node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    return node
