"""SmoothQuant: migrate a transformer's activation outliers to weights (Xiao et al., ICML 2023).

An activation has one scale for all channels, so a few large channels leave little resolution for
the others. Dividing a channel in the LayerNorm, and multiplying the next layer's weights by the
same factor, leaves the fp32 output unchanged.
"""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import numpy_helper

from dgdeploy.array_types import ImageArray
from dgdeploy.export.graph_edits import copy_model
from dgdeploy.export.onnx_utils import count_consumers, map_producers, set_weight
from dgdeploy.quantization.calibration import measure_channel_abs_max

_MIGRATION_STRENGTH = 0.6  # alpha in the paper
_MIN_ACTIVATION_ABS_MAX = 1e-3
_MIN_WEIGHT_ABS_MAX = 1e-5


def apply_smooth_quant(model: onnx.ModelProto, batches: Iterable[ImageArray]) -> onnx.ModelProto:
    """Return an equivalent graph in which each LayerNorm-MatMul pair is rescaled per channel.

    If `model` has no such pair, it is returned itself and `batches` is not read.
    """
    pairs = _find_norm_matmul_pairs(model.graph)
    if not pairs:
        return model
    activation_names = [matmul.input[0] for _, matmul in pairs]
    channel_abs_maxima = measure_channel_abs_max(model, activation_names, batches)
    smoothed_model = copy_model(model)
    tensors = {tensor.name: tensor for tensor in smoothed_model.graph.initializer}
    for (norm, matmul), channel_abs_max in zip(pairs, channel_abs_maxima, strict=True):
        weight = numpy_helper.to_array(tensors[matmul.input[1]])
        weight_abs_max = np.abs(weight).max(axis=1).clip(min=_MIN_WEIGHT_ABS_MAX)
        input_abs_max = channel_abs_max.clip(min=_MIN_ACTIVATION_ABS_MAX)
        scale = input_abs_max**_MIGRATION_STRENGTH / weight_abs_max ** (1 - _MIGRATION_STRENGTH)
        set_weight(tensors[matmul.input[1]], weight * scale[:, None])
        inverse_scale = 1 / scale
        for name in norm.input[1:]:
            set_weight(tensors[name], numpy_helper.to_array(tensors[name]) * inverse_scale)
    return smoothed_model


def _find_norm_matmul_pairs(graph: onnx.GraphProto) -> list[tuple[onnx.NodeProto, onnx.NodeProto]]:
    """Return each LayerNorm with the MatMul that it feeds, if no other node reads their tensors."""
    producers = map_producers(graph)
    use_counts = count_consumers(graph)
    weight_ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    pairs = []
    for node in graph.node:
        if node.op_type != "MatMul" or weight_ranks.get(node.input[1]) != 2:
            continue
        norm = producers.get(node.input[0])
        if norm is None or norm.op_type != "LayerNormalization":
            continue
        affine_names = norm.input[1:]  # the scale and the optional bias
        is_per_channel = all(weight_ranks.get(name) == 1 for name in affine_names)
        is_unshared = all(use_counts[name] == 1 for name in (*node.input, *affine_names))
        if is_per_channel and is_unshared:
            pairs.append((norm, node))
    return pairs
