"""Rounding of convolution weights that minimizes the output error, and bias correction."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import numpy_helper
from scipy import linalg

from dgdeploy.array_types import FloatArray
from dgdeploy.export.graph_edits import copy_model
from dgdeploy.export.onnx_utils import count_consumers, set_weight

_MIN_ABS_MAX = 1e-30  # avoids division by zero in a channel whose weights are all zero
_DAMPING_FRACTION = 0.01  # of the mean variance; makes the covariance invertible


def round_convolutions(
    model: onnx.ModelProto,
    nodes: Iterable[onnx.NodeProto],
    max_quantized_weight: int,
    channel_means: Mapping[str, FloatArray],
) -> onnx.ModelProto:
    """Round the weights of 2D convolutions to the quantization grid, and correct their biases.

    Args:
        model: The fp32 graph. It is not modified.
        nodes: The nodes to round. Other operators and shared weights are skipped.
        max_quantized_weight: The largest magnitude of a quantized weight.
        channel_means: The per-channel mean of each convolution's input, by tensor name.

    Returns:
        A copy of `model`, still in fp32.
    """
    rounded_model = copy_model(model)
    tensors = {tensor.name: tensor for tensor in rounded_model.graph.initializer}
    use_counts = count_consumers(model.graph)

    for node in nodes:
        input_name, weight_name = node.input[:2]
        if node.op_type != "Conv" or input_name not in channel_means or use_counts[weight_name] > 1:
            continue
        weights = numpy_helper.to_array(tensors[weight_name])
        rounded_weights = round_kernels(weights, max_quantized_weight)
        set_weight(tensors[weight_name], rounded_weights)

        bias_name = node.input[2] if len(node.input) > 2 else ""
        if bias_name in tensors and use_counts[bias_name] == 1:
            output_errors = estimate_output_errors(
                rounded_weights - weights, channel_means[input_name]
            )
            bias = numpy_helper.to_array(tensors[bias_name])
            set_weight(tensors[bias_name], bias - output_errors)
    return rounded_model


def estimate_output_errors(weight_errors: FloatArray, input_means: FloatArray) -> FloatArray:
    """Return the mean error of each output channel, given OIHW `weight_errors`.

    Bias correction subtracts it from the bias (Nagel et al., ICCV 2019).
    """
    kernel_errors = weight_errors.sum(axis=(2, 3))
    return np.asarray((kernel_errors * expand_to_filters(input_means, weight_errors)).sum(axis=1))


def expand_to_filters(channel_values: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the value of the input channel that each kernel of the OIHW `weights` reads."""
    group_values = channel_values.reshape(-1, weights.shape[1])
    return group_values.repeat(len(weights) // len(group_values), axis=0)


def compute_weight_scales(weights: FloatArray, max_quantized_weight: int) -> FloatArray:
    """Return the quantization step of each output channel, with the rank of the OIHW `weights`."""
    abs_max = np.abs(weights).max(axis=(1, 2, 3), keepdims=True).clip(min=_MIN_ABS_MAX)
    return np.asarray(abs_max / max_quantized_weight)


def round_kernels(weights: FloatArray, max_quantized_weight: int) -> FloatArray:
    """Round OIHW `weights` per output channel, preserving each kernel's sum to half a step.

    Neighboring pixels are correlated, so the error in a kernel's sum dominates. To cancel it, the
    weights nearest to a midpoint are rounded in the other direction (Guo et al., ICLR 2022).
    """
    scale = compute_weight_scales(weights, max_quantized_weight)
    scaled_weights = (weights / scale).reshape(*weights.shape[:2], -1)
    nearest_integers = scaled_weights.round()
    rounding_errors = nearest_integers - scaled_weights
    sum_errors = rounding_errors.sum(axis=2, keepdims=True).round()
    directions = np.sign(sum_errors)
    error_ranks = (-directions * rounding_errors).argsort(axis=2).argsort(axis=2)
    is_flipped = error_ranks < np.abs(sum_errors)
    integers = np.where(is_flipped, nearest_integers - directions, nearest_integers)
    return np.asarray(integers.reshape(weights.shape) * scale, np.float32)


def round_with_error_feedback(
    weights: FloatArray, max_quantized_weight: int, covariance: FloatArray
) -> FloatArray:
    """Round a 1x1 convolution's `weights` with GPTQ (Frantar et al., ICLR 2023).

    The input channels are rounded in order of descending variance. The weights of the remaining
    channels are adjusted to cancel each error, as far as `covariance` predicts it.

    Args:
        weights: The OIHW weights, with a height and width of 1.
        max_quantized_weight: The largest magnitude of a quantized weight.
        covariance: The covariance matrix of the input channels.

    Returns:
        Multiples of `compute_weight_scales(weights, max_quantized_weight)`.
    """
    scale = compute_weight_scales(weights, max_quantized_weight)
    variances = np.diag(covariance).clip(min=0)
    order = np.argsort(-variances, kind="stable")
    hessian = covariance[np.ix_(order, order)].astype(np.float64)
    hessian += np.eye(len(order)) * (_DAMPING_FRACTION * variances.mean() + _MIN_ABS_MAX)
    try:
        factor = linalg.cholesky(linalg.inv(hessian), lower=True)
    except linalg.LinAlgError:  # the input is constant up to rounding, so bias correction suffices
        return round_kernels(weights, max_quantized_weight)

    scaled_weights = (weights / scale)[:, :, 0, 0].T
    integers = np.empty_like(scaled_weights)
    errors = np.empty(scaled_weights.shape)
    for step, channel in enumerate(order):
        targets = scaled_weights[channel] - factor[step, :step] @ errors[:step]
        integers[channel] = targets.round().clip(-max_quantized_weight, max_quantized_weight)
        errors[step] = (targets - integers[channel]) / factor[step, step]
    return np.asarray(integers.T.reshape(weights.shape) * scale, np.float32)
