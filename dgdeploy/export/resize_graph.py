"""`to_pixels` in plain ONNX operators: halving, cropping and antialiased bicubic resizing.

TensorRT ignores or refuses an antialiased `Resize`, so the filter is two matrix products. The graph
repeats the fixed-point arithmetic of kornia-rs in fp32, which holds those integers exactly. Lengths
are computed in int64 only, because TensorRT must derive them before it runs the graph.
"""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from dgdeploy.export.graph_builder import GraphBuilder, Operand, Value
from dgdeploy.runtime.frame import MAX_FIXED_FRAME_SIDE, MAX_FRAME_SIDE, FrameConfig, count_halvings
from dgdeploy.runtime.pixels import PreprocessConfig, compute_crop_slice, compute_min_size

_ROW_AXIS = 1
_COLUMN_AXIS = 2
_WEIGHT_SCALE = 2.0**14  # kornia-rs stores filter weights with 14 fractional bits
_FRACTION_DENOMINATOR = 1024
# TensorRT inlines a halving four times into the next one, so its build time and engine size grow
# exponentially with their number. A product with the identity matrix ends such a fusion.
_MAX_FUSED_HALVING_COUNT = 2


class _AxisFilter(NamedTuple):
    """The crop and the resizing of one axis."""

    indices: Value
    """The source index of each tap. Beyond the crop, its edge is repeated."""
    weights: Value
    """The weight of each tap for each output pixel: output size by tap count."""


def add_resize_nodes(
    builder: GraphBuilder,
    frame: Value,
    frame_config: FrameConfig,
    preprocess_config: PreprocessConfig,
) -> Value:
    """Add the nodes that compute `to_pixels`.

    Args:
        builder: Receives the nodes.
        frame: A batch of frames, as fp32 NHWC.
        frame_config: The size and channel order of `frame`.
        preprocess_config: The output size and the region.

    Returns:
        The batch as fp32 NCHW RGB, with integer values from 0 to 255.
    """
    apply = builder.apply_operator
    lengths: list[Value]
    if frame_config.size:
        lengths = [np.array(length, np.int64) for length in reversed(frame_config.size)]
    else:
        shape = apply("Shape", frame)
        lengths = [apply("Gather", shape, axis) for axis in (_ROW_AXIS, _COLUMN_AXIS)]
    min_size = compute_min_size(preprocess_config)
    max_width, max_height = frame_config.size or (MAX_FRAME_SIDE, MAX_FRAME_SIDE)
    for step in range(count_halvings(max_height, max_width, min_size)):
        if step and step % _MAX_FUSED_HALVING_COUNT == 0:
            frame = apply("MatMul", frame, np.eye(3, dtype=np.float32))
        frame, lengths = _halve_if_large(builder, frame, lengths, min_size)

    left, top, right, bottom = preprocess_config.region or (0, 0, 1, 1)
    rows = _build_filter(builder, lengths[0], top, bottom, preprocess_config.height)
    columns = _build_filter(builder, lengths[1], left, right, preprocess_config.width)
    pixels = apply("Gather", frame, rows.indices, axis=_ROW_AXIS)
    pixels = apply("Gather", pixels, columns.indices, axis=_COLUMN_AXIS)
    pixels = apply("Transpose", pixels, perm=[0, 3, 1, 2])
    # The horizontal pass is rounded but not clipped.
    pixels = apply("MatMul", pixels, apply("Transpose", columns.weights, perm=[1, 0]))
    pixels = apply("MatMul", rows.weights, _round_half_up(builder, pixels))
    pixels = apply("Clip", _round_half_up(builder, pixels), 0.0, 255.0)
    if frame_config.channels == "bgr":
        pixels = apply("Gather", pixels, [2, 1, 0], axis=1)
    return pixels


def _halve_if_large(
    builder: GraphBuilder, frame: Value, lengths: list[Value], min_size: tuple[int, int]
) -> tuple[Value, list[Value]]:
    """Average 2x2 blocks if `frame` is at least twice `min_size`, and return it with its lengths.

    A smaller frame has a stride of 1, so each pixel is averaged with itself, and no `If` is needed.
    """
    apply = builder.apply_operator
    ratios = [apply("Div", length, side) for length, side in zip(lengths, min_size, strict=True)]
    stride = apply("Max", apply("Min", apply("Min", *ratios), 2), 1)
    offset = apply("Sub", stride, 1)
    new_lengths = []
    for axis, length in zip((_ROW_AXIS, _COLUMN_AXIS), lengths, strict=True):
        new_length = apply("Div", apply("Add", length, offset), stride)
        first_indices = apply("Mul", apply("Range", 0, new_length, 1), stride)
        # An odd length repeats its last pixel.
        second_indices = apply("Min", apply("Add", first_indices, offset), apply("Sub", length, 1))
        frame = apply(
            "Add",
            apply("Gather", frame, first_indices, axis=axis),
            apply("Gather", frame, second_indices, axis=axis),
        )
        new_lengths.append(new_length)
    return _round_half_up(builder, apply("Mul", frame, 0.25)), new_lengths


def _build_filter(
    builder: GraphBuilder, length: Value, start: float, stop: float, output_size: int
) -> _AxisFilter:
    """Return the filter for the part of an axis between the fractions `start` and `stop`."""
    apply = builder.apply_operator
    crop_start, crop_length = _compute_crop(builder, length, start, stop)
    # The tap count uses an upper bound: TensorRT cannot take a shape from `_compute_crop`'s table.
    numerator = int((stop - start) * _FRACTION_DENOMINATOR) + 1
    max_length = apply("Div", apply("Mul", length, numerator), _FRACTION_DENOMINATOR)
    max_length = apply("Add", max_length, 2)
    padding = apply("Add", apply("Div", apply("Mul", max_length, 2), output_size), 2)
    tap_count = apply("Add", max_length, apply("Mul", padding, 2))
    positions = apply("Sub", apply("Range", 0, tap_count, 1), padding)
    indices = apply("Min", apply("Max", positions, 0), apply("Sub", crop_length, 1))
    weights = _compute_weights(builder, positions, crop_length, output_size)
    return _AxisFilter(apply("Add", indices, crop_start), weights)


def _compute_crop(
    builder: GraphBuilder, length: Value, start: float, stop: float
) -> tuple[Operand, Value]:
    """Return the first index and the length of the crop.

    They come from a table, because a product in fp32 may round to another pixel than Python's.
    """
    if (start, stop) == (0, 1):
        return 0, length
    max_length = MAX_FIXED_FRAME_SIDE if isinstance(length, str) else int(length)
    crops = [compute_crop_slice(start, stop, side) for side in range(1, max_length + 1)]
    index = builder.apply_operator("Sub", length, 1)
    return (
        builder.apply_operator("Gather", [crop.start for crop in crops], index),
        builder.apply_operator("Gather", [crop.stop - crop.start for crop in crops], index),
    )


def _compute_weights(
    builder: GraphBuilder, positions: Value, crop_length: Value, output_size: int
) -> Value:
    """Return the bicubic weights of the taps at `positions`, relative to the crop's start."""
    apply = builder.apply_operator
    length = apply("Cast", crop_length, to=TensorProto.FLOAT)
    # Pixel centers, in units of 1 / (2 * length * output_size) of the crop, are integers.
    tap_centers = apply("Mul", apply("Add", apply("Mul", positions, 2), 1), output_size)
    tap_centers = apply("Cast", tap_centers, to=TensorProto.FLOAT)
    odd_numbers = np.arange(1, 2 * output_size, 2, dtype=np.float32)[:, None]
    distances = apply("Abs", apply("Sub", tap_centers, apply("Mul", odd_numbers, length)))
    # Downsampling widens the kernel by the scale, which is the antialiasing.
    kernel_unit = apply("Mul", apply("Max", length, float(output_size)), 2.0)
    weights = _evaluate_cubic_kernel(builder, apply("Div", distances, kernel_unit))

    scale = apply("Div", _WEIGHT_SCALE, apply("ReduceSum", weights, [1]))
    weights = _round_half_up(builder, apply("Mul", weights, scale))
    # The first largest weight takes the rounding error, so that each row sums to exactly 1.
    rounding_error = apply("Sub", _WEIGHT_SCALE, apply("ReduceSum", weights, [1]))
    # TensorRT's ArgMax may select any of equal values, so a ramp below 1 breaks the ties.
    ramp = apply("Div", tap_centers, apply("Mul", length, 8.0 * output_size))
    ranks = apply("Sub", apply("Sub", weights, apply("ReduceMax", weights, [1])), ramp)
    is_first_largest = apply("Equal", ranks, apply("ReduceMax", ranks, [1]))
    is_first_largest = apply("Cast", is_first_largest, to=TensorProto.FLOAT)
    weights = apply("Add", weights, apply("Mul", is_first_largest, rounding_error))
    return apply("Mul", weights, 1 / _WEIGHT_SCALE)


def _evaluate_cubic_kernel(builder: GraphBuilder, distances: Value) -> Value:
    """Return Keys' cubic kernel with a = -0.5 at the non-negative `distances`.

    With u = max(1 - d, 0) and v = max(2 - d, 0), it equals v^2 (v - 1) / 2 + u^2 (1 - 2u).
    """
    apply = builder.apply_operator
    inner = apply("Relu", apply("Sub", 1.0, distances))
    outer = apply("Relu", apply("Sub", 2.0, distances))
    inner_factor = apply("Sub", 1.0, apply("Mul", inner, 2.0))
    outer_factor = apply("Mul", apply("Sub", outer, 1.0), 0.5)
    inner_term = apply("Mul", apply("Mul", inner, inner), inner_factor)
    outer_term = apply("Mul", apply("Mul", outer, outer), outer_factor)
    return apply("Add", outer_term, inner_term)


def _round_half_up(builder: GraphBuilder, values: Value) -> Value:
    return builder.apply_operator("Floor", builder.apply_operator("Add", values, 0.5))
