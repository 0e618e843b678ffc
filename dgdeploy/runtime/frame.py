"""The input of a frame file: a raw uint8 frame, which the graph itself crops and resizes."""

import math
from functools import lru_cache
from typing import Annotated, Literal

import msgspec
import numpy as np
from PIL import Image

from dgdeploy.array_types import FloatArray, ImageArray
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.fork import get_imgproc
from dgdeploy.runtime.image_decode import Channels, ImageInput, decode_image
from dgdeploy.runtime.pixels import (
    PreprocessConfig,
    check_channels,
    compute_crop_slice,
    compute_min_size,
    to_pixels,
)

MAX_FRAME_SIDE = 4096
"""The largest height and width for a file that takes any size. An engine allocates for it."""
MAX_FIXED_FRAME_SIDE = 8192
_BACKGROUND_VALUE = 128
_ANY_SIZE_SCALE = 2.5  # a frame of this many times the minimum size is both halved and resized
_MAX_CACHED_FILTER_COUNT = 8

FrameSide = Annotated[int, msgspec.Meta(ge=1, le=MAX_FIXED_FRAME_SIDE)]
FrameSize = tuple[int, int] | Literal["any"]


class FrameConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The frames that a frame file takes, stored in its model card."""

    size: tuple[FrameSide, FrameSide] | None
    """The width and height. None for any size."""
    channels: Channels = "rgb"

    def describe_frames(self) -> str:
        """Return a phrase such as "1920x1080 BGR frames"."""
        if self.size is None:
            return f"{self.channels.upper()} frames of any size"
        return f"{self.size[0]}x{self.size[1]} {self.channels.upper()} frames"

    def fit_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width at which the file takes an image of `height` and `width`."""
        if self.size is None:
            return min(height, MAX_FRAME_SIDE), min(width, MAX_FRAME_SIDE)
        return self.size[1], self.size[0]


def create_frame_config(frame_size: FrameSize | None, channels: Channels) -> FrameConfig | None:
    """Validate the arguments of `export`, and return None if they request no frame file.

    Raises:
        DgdeployError: An argument is invalid, or `channels` is "bgr" without a `frame_size`.
    """
    check_channels(channels)
    if frame_size is None:
        if channels != "rgb":
            raise DgdeployError(f"--channels {channels} is for frame files. Add --frame-size.")
        return None
    try:
        size = None if frame_size == "any" else frame_size
        return msgspec.convert({"size": size, "channels": channels}, FrameConfig)
    except msgspec.ValidationError as error:
        raise DgdeployError(
            f"frame_size must be 'any', or a width and a height from 1 to {MAX_FIXED_FRAME_SIDE}, "
            f"got {frame_size!r}."
        ) from error


def to_frame(
    image: ImageInput,
    frame_config: FrameConfig,
    preprocess_config: PreprocessConfig,
    channels: Channels = "rgb",
) -> ImageArray:
    """Decode `image` as the input of a frame file.

    Args:
        image: Any input that `Classifier.predict` accepts, in host memory.
        frame_config: The frames that the file takes.
        preprocess_config: The file's preprocessing, with the bit depth of a uint16 image.
        channels: The channel order of an array. Other inputs ignore it.

    Returns:
        A uint8 HWC array in the file's channel order: the decoded image if the file takes its size,
        which may share memory with `image`, or else the result of `synthesize_frame`.

    Raises:
        ImageError: `image` cannot be read.
        DgdeployError: `channels` is invalid.
    """
    check_channels(channels)
    if not isinstance(image, np.ndarray):
        channels = "rgb"
    width, height = frame_config.size or (MAX_FRAME_SIDE, MAX_FRAME_SIDE)
    frame = decode_image(image, (height, width), preprocess_config.bit_depth)
    if frame_config.fit_shape(*frame.shape[:2]) != frame.shape[:2]:
        pixels = to_pixels(frame, preprocess_config, channels)
        return synthesize_frame(pixels, frame_config, preprocess_config)
    if channels != frame_config.channels:
        frame = get_imgproc().bgr_from_rgb(np.ascontiguousarray(frame))
    return frame


def synthesize_frame(
    pixels: ImageArray, frame_config: FrameConfig, preprocess_config: PreprocessConfig
) -> ImageArray:
    """Return a frame that a frame file reduces to nearly `pixels`, the result of `to_pixels`.

    Plain enlarging would blur the image a second time, which changes labels. So the region holds
    the pseudo-inverse of the bicubic filter, in blocks that halving restores. The rest is gray.
    """
    min_size = compute_min_size(preprocess_config)
    height, width = frame_config.fit_shape(*(int(_ANY_SIZE_SCALE * side) for side in min_size))
    block_size = 2 ** count_halvings(height, width, min_size)
    row_count, column_count = math.ceil(height / block_size), math.ceil(width / block_size)
    blocks = np.full((row_count, column_count, 3), _BACKGROUND_VALUE, np.uint8)
    left, top, right, bottom = preprocess_config.region or (0, 0, 1, 1)
    crop = blocks[
        compute_crop_slice(top, bottom, row_count), compute_crop_slice(left, right, column_count)
    ]
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
    rows = _invert_bicubic_filter(crop.shape[0], preprocess_config.height)
    columns = _invert_bicubic_filter(crop.shape[1], preprocess_config.width)
    crop[:] = np.rint(rows @ planes @ columns.T).clip(0, 255).transpose(1, 2, 0)
    if frame_config.channels == "bgr":
        blocks = blocks[..., ::-1]
    return blocks.repeat(block_size, axis=1)[:, :width].repeat(block_size, axis=0)[:height]


def count_halvings(height: int, width: int, min_size: tuple[int, int]) -> int:
    """Return how often `to_pixels` halves a frame, given the result of `compute_min_size`."""
    count = 0
    while height >= 2 * min_size[0] and width >= 2 * min_size[1]:
        height, width = (height + 1) // 2, (width + 1) // 2
        count += 1
    return count


@lru_cache(maxsize=_MAX_CACHED_FILTER_COUNT)
def _invert_bicubic_filter(input_length: int, output_length: int) -> FloatArray:
    """Return the pseudo-inverse of the matrix that resizes an axis. Pillow has the same kernel."""
    padding = 2 * math.ceil(input_length / output_length)  # kornia-rs repeats the edge pixels
    identity = np.pad(np.eye(input_length, dtype=np.float32), ((padding, padding), (0, 0)), "edge")
    box = (0, padding, input_length, padding + input_length)
    size = (input_length, output_length)
    weights = Image.fromarray(identity).resize(size, Image.Resampling.BICUBIC, box)
    return np.linalg.pinv(np.asarray(weights)).astype(np.float32)
