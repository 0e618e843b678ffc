"""Preprocessing: the conversion of an image to the model's input.

Training, calibration, verification and the runtime all call `to_pixels`. Stored reference logits
depend on its exact output, so any change to that output needs a new `PreprocessConfig.version`.
"""

import hashlib
import math
import sys
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal, cast

import msgspec
import numpy as np

from dgdeploy.array_types import ImageArray
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.fork import get_imgproc, is_forked_child
from dgdeploy.runtime.image_decode import Channels, ImageInput, decode_image

Side = Annotated[int, msgspec.Meta(ge=8, le=4096)]
BitDepth = Annotated[int, msgspec.Meta(ge=8, le=16)]
Region = tuple[float, float, float, float]

_TEST_IMAGE_SHAPE = (32, 150, 3)


class PreprocessConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The parameters of `to_pixels`, stored in the model card."""

    height: Side
    width: Side
    bit_depth: BitDepth | None = 16
    """The number of significant bits in uint16 images. None if training had no such image."""
    region: Region | None = None
    """The crop: left, top, right and bottom, as fractions of the upright frame."""
    version: Literal[1] = 1
    is_16_bit: Literal[True] | msgspec.UnsetType = msgspec.UNSET
    """Confirms a `bit_depth` of 16, which releases up to 0.4.0 also wrote in place of None."""

    def __post_init__(self) -> None:
        check_region(self.region)


def set_bit_depth(preprocess_config: PreprocessConfig, bit_depth: int | None) -> PreprocessConfig:
    """Return a copy of `preprocess_config` with a confirmed `bit_depth`, or None if unknown."""
    if bit_depth is not None and bit_depth not in range(8, 17):
        raise DgdeployError(f"bit_depth must be an integer from 8 to 16, got {bit_depth!r}.")
    is_16_bit = True if bit_depth == 16 else msgspec.UNSET
    bit_depth = None if bit_depth is None else int(bit_depth)
    return msgspec.structs.replace(preprocess_config, bit_depth=bit_depth, is_16_bit=is_16_bit)


def discard_unconfirmed_depth(preprocess_config: PreprocessConfig) -> PreprocessConfig:
    """Replace an unconfirmed `bit_depth` of 16 with None, for images from outside the run."""
    is_unconfirmed = (
        preprocess_config.bit_depth == 16 and preprocess_config.is_16_bit is msgspec.UNSET
    )
    return set_bit_depth(preprocess_config, None) if is_unconfirmed else preprocess_config


def check_region(region: Region | None) -> None:
    """Validate that `region` is None or a non-empty rectangle within the frame.

    Raises:
        ValueError: It is neither. msgspec adds the field's path to this exception type.
    """
    if not region:
        return
    left, top, right, bottom = region
    is_valid = 0 <= left < right <= 1 and 0 <= top < bottom <= 1
    if not is_valid:
        raise ValueError(
            "region is [left, top, right, bottom] as fractions of the frame, from 0 to 1, as in "
            f"[0.25, 0, 0.75, 1], but got {list(region)}. Divide pixel coordinates by the frame's "
            "width and height"
        )


def check_channels(channels: object) -> None:
    """Raise `DgdeployError` unless `channels` is a channel order."""
    if channels not in ("rgb", "bgr"):
        raise DgdeployError(f"channels must be 'rgb' or 'bgr', got {channels!r}.")


def to_pixels(
    image: ImageInput, preprocess_config: PreprocessConfig, channels: Channels = "rgb"
) -> ImageArray:
    """Decode, orient, crop and resize `image`, with antialiasing.

    Args:
        image: Any input that `Classifier.predict` accepts.
        preprocess_config: The output size, the crop and the bit depth, usually `card.pixels`.
        channels: The channel order of an array. Other inputs ignore it.

    Returns:
        A new uint8 RGB array of shape (height, width, 3).

    Raises:
        ImageError: `image` cannot be read.
        DgdeployError: `channels` is invalid.
    """
    check_channels(channels)
    size = (preprocess_config.height, preprocess_config.width)
    left, top, right, bottom = preprocess_config.region or (0, 0, 1, 1)
    min_size = compute_min_size(preprocess_config)
    frame = _downsample_by_halving(
        decode_image(image, min_size, preprocess_config.bit_depth), min_size
    )
    crop = frame[
        compute_crop_slice(top, bottom, frame.shape[0]),
        compute_crop_slice(left, right, frame.shape[1]),
    ]
    # The result is always a new array, because the caller may reuse its frame.
    pixels = crop.copy() if crop.shape[:2] == size else _resize_image(crop, size, "bicubic")
    if channels == "bgr" and isinstance(image, np.ndarray):
        return cast(ImageArray, get_imgproc().bgr_from_rgb(np.ascontiguousarray(pixels)))
    return pixels


def compute_min_size(preprocess_config: PreprocessConfig) -> tuple[int, int]:
    """Return the height and width of the smallest frame whose region fills the model's input."""
    left, top, right, bottom = preprocess_config.region or (0, 0, 1, 1)
    return (
        math.ceil(preprocess_config.height / (bottom - top)),
        math.ceil(preprocess_config.width / (right - left)),
    )


def _downsample_by_halving(pixels: ImageArray, min_size: tuple[int, int]) -> ImageArray:
    """Average 2x2 blocks repeatedly, while the result is at least `min_size`.

    This matches scaled JPEG decoding, so a file and its decoded frame give similar pixels.
    """
    while pixels.shape[0] >= 2 * min_size[0] and pixels.shape[1] >= 2 * min_size[1]:
        height, width, _ = pixels.shape
        if height % 2 or width % 2:  # bilinear equals the block mean only at a scale of exactly 1/2
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        # OpenCV's thread pool is not safe to use after a fork.
        cv2 = None if is_forked_child() else sys.modules.get("cv2")
        downsample = _select_downsample_function(cv2)
        pixels = downsample(pixels)
    return pixels


@cache
def _select_downsample_function(cv2: Any) -> Callable[[ImageArray], ImageArray]:
    """Return a function that halves an image's size, using the module `cv2` if it is usable.

    A camera application has already imported OpenCV, which halves a frame three times as fast. It
    cannot be a dependency, because its distributions overwrite each other. It is used only if its
    output for a test image is identical to that of kornia-rs.
    """

    def downsample_with_kornia(pixels: ImageArray) -> ImageArray:
        return _resize_image(pixels, (pixels.shape[0] // 2, pixels.shape[1] // 2), "bilinear")

    def downsample_with_opencv(pixels: ImageArray) -> ImageArray:
        size = (pixels.shape[1] // 2, pixels.shape[0] // 2)
        return cast(ImageArray, cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))

    if not hasattr(cv2, "resize"):
        return downsample_with_kornia
    random_bytes = hashlib.shake_128().digest(math.prod(_TEST_IMAGE_SHAPE))
    test_image = np.frombuffer(random_bytes, np.uint8).reshape(_TEST_IMAGE_SHAPE)
    is_identical = np.array_equal(
        downsample_with_opencv(test_image), downsample_with_kornia(test_image)
    )
    return downsample_with_opencv if is_identical else downsample_with_kornia


def _resize_image(pixels: ImageArray, size: tuple[int, int], kernel: str) -> ImageArray:
    pixels = np.ascontiguousarray(pixels)
    return cast(ImageArray, get_imgproc().resize(pixels, size, kernel, antialias=True))


def compute_crop_slice(start: float, stop: float, length: int) -> slice:
    """Return the non-empty slice between the fractions `start` and `stop` of `length` pixels."""
    start_index = min(round(start * length), length - 1)
    return slice(start_index, max(round(stop * length), start_index + 1))
