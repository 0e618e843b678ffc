"""Decoding of every supported input type to an upright uint8 RGB array."""

import os
import threading
from contextlib import nullcontext, suppress
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from dgdeploy.array_types import ImageArray
from dgdeploy.errors import DgdeployError, ImageError
from dgdeploy.runtime.fork import ForkHandler, register_fork_handler
from dgdeploy.runtime.high_bit_depth import (
    infer_png_depth,
    read_declared_depth,
    read_low_bytes,
    read_ppm_samples,
    read_significant_bits,
    resolve_sample_depth,
)
from dgdeploy.runtime.image_file import has_image_signature, open_image, read_file_object

Channels = Literal["rgb", "bgr"]
ImageInput = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | NDArray[Any]
)

_MIN_BLANK_VALUE = 224  # an image with no lower pixel value is invisible on a white background
_LARGE_IMAGE_PIXELS = 30_000_000
_MAX_CONCURRENT_LARGE_DECODES = 2
_MAX_UINT16 = 65535
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _LargeImageLimiter(ForkHandler):
    """Limits concurrent decodes of large images, which need about 10 bytes per pixel."""

    def __init__(self) -> None:
        self.semaphore = threading.Semaphore(_MAX_CONCURRENT_LARGE_DECODES)
        register_fork_handler(self)

    def resume_in_child(self) -> None:
        """Replace the semaphore, which a thread of the parent may have held at the fork."""
        self.semaphore = threading.Semaphore(_MAX_CONCURRENT_LARGE_DECODES)


_large_image_limiter = _LargeImageLimiter()


class Frame(NamedTuple):
    """A decoded image, before its conversion to 8 bits."""

    pixel_values: NDArray[Any]
    """Upright, as uint8 RGB or as uint16 gray, RGB or RGBA."""
    shape: tuple[int, int]
    """The upright height and width at full scale."""
    bit_depth: int | None = None
    """The depth of uint16 `pixel_values`, if the file's header determines it."""
    full_range_pixels: NDArray[Any] | None = None
    """For 16-bit RGBA and color PPM files: the uint8 image if the samples use all 16 bits."""


def decode_image(image: ImageInput, min_size: tuple[int, int], bit_depth: int | None) -> ImageArray:
    """Decode `image` to a uint8 RGB array of shape (height, width, 3).

    Args:
        image: The image to decode.
        min_size: An upright (height, width). A JPEG file is decoded at the smallest scale (1/2,
            1/4 or 1/8) that is at least this size.
        bit_depth: The depth of uint16 samples, unless the file declares its own.

    Raises:
        ImageError: `image` cannot be read.
    """
    frame = Frame(image, (0, 0)) if isinstance(image, np.ndarray) else read_frame(image, min_size)
    try:
        return convert_frame(frame, bit_depth)
    except DgdeployError as error:
        raise _make_image_error(image, error) from error


def read_frame(image: ImageInput, min_size: tuple[int, int]) -> Frame:
    """Decode a file or a PIL image as `decode_image` does, but keep 16-bit samples."""
    is_file_object = hasattr(image, "read") and not isinstance(image, os.PathLike)
    if not is_file_object and not isinstance(
        image, str | os.PathLike | bytes | bytearray | memoryview | Image.Image
    ):
        raise ImageError(
            f"Cannot read a {type(image).__name__} as an image. "
            "Pass a path, a file's bytes, a binary file object, a PIL image or a NumPy array."
        )
    try:
        if isinstance(image, Image.Image):
            return _load_frame(image)
        source: Any = bytes(image) if isinstance(image, bytearray | memoryview) else image
        with open_image(read_file_object(source) if is_file_object else source) as opened_image:
            if opened_image.format in ("JPEG", "MPO"):
                return _load_jpeg_frame(opened_image, min_size)
            is_large = opened_image.width * opened_image.height > _LARGE_IMAGE_PIXELS
            with _large_image_limiter.semaphore if is_large else nullcontext():
                return _load_frame(opened_image)
    except Exception as error:  # Pillow's decoders raise many types on a damaged file
        raise _make_image_error(image, error) from error


def convert_frame(frame: Frame, bit_depth: int | None) -> ImageArray:
    """Convert `frame` to uint8 RGB. `bit_depth` applies unless the frame has its own."""
    array = _check_array(frame.pixel_values)
    if array.itemsize == 2:
        max_value = int(array[..., :3].max())
        bit_depth = resolve_sample_depth(max_value, frame.bit_depth or bit_depth)
        if frame.full_range_pixels is not None and (bit_depth == 16 or max_value >> bit_depth):
            array = frame.full_range_pixels
        elif max_value >> bit_depth:
            raise ImageError(
                f"its maximum pixel value is {max_value}, which exceeds the model's {bit_depth} "
                "bits. Set bit_depth in Classifier, or train with "
                f"data.bit_depth = {max_value.bit_length()} or more"
            )
        else:
            samples = array
            array = (samples >> (bit_depth - 8)).astype(np.uint8)
            if samples.shape[2] == 4 and int(samples[..., 3].max()) >> bit_depth:
                array[..., 3] = samples[..., 3] >> 8  # alpha may use 16 bits at any color depth
    if array.shape[2] == 4:
        return _composite_alpha(Image.fromarray(array))
    return array.repeat(3, axis=2) if array.shape[2] == 1 else array


def _make_image_error(image: ImageInput, error: Exception) -> ImageError:
    """Return an `ImageError` with the name of `image` and the cause in `error`."""
    name = getattr(image, "name", None)
    if isinstance(image, str | os.PathLike):
        name = os.fspath(image)
    if not isinstance(name, str):
        name = "the image"
    if isinstance(error, MemoryError):
        reason = "there is not enough memory"
    else:
        reason = getattr(error, "strerror", None) or str(error).strip()
    return ImageError(f"Cannot read {name}: {reason.rstrip('.')}.")


def _load_jpeg_frame(image: Image.Image, min_size: tuple[int, int]) -> Frame:
    """Decode a JPEG file at the smallest scale that is at least `min_size` when upright."""
    min_height, min_width = min_size
    if _read_exif_orientation(image) in _AXIS_SWAPPING_ORIENTATIONS:
        upright_shape = (image.width, image.height)
        image.draft(None, (min_height, min_width))
    else:
        upright_shape = (image.height, image.width)
        image.draft(None, (min_width, min_height))
    return Frame(_convert_pillow_image(image), upright_shape)


def _load_frame(image: Image.Image) -> Frame:
    samples = read_ppm_samples(image)
    if samples is not None:
        rounded_pixels = np.rint(samples / np.float32(_MAX_UINT16 / 255)).astype(np.uint8)
        return Frame(samples, samples.shape[:2], full_range_pixels=rounded_pixels)
    bit_depth = read_declared_depth(image)
    significant_bits = read_significant_bits(image)
    low_image = read_low_bytes(image)
    full_range_pixels = None
    if low_image is None:
        samples = _convert_pillow_image(image)
    else:
        high_bytes = np.asarray(_apply_exif_orientation(image))
        samples = high_bytes.astype(np.uint16)
        samples <<= 8
        samples |= np.asarray(_apply_exif_orientation(low_image))
        full_range_pixels = high_bytes if image.mode == "RGBA" else None
    if significant_bits:
        bit_depth = infer_png_depth(np.atleast_3d(samples)[..., :3], significant_bits)
    return Frame(samples, samples.shape[:2], bit_depth, full_range_pixels)


def _read_exif_orientation(image: Image.Image) -> object:
    with suppress(Exception):  # image viewers also ignore damaged EXIF tags
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def _convert_pillow_image(image: Image.Image) -> NDArray[Any]:
    image = _apply_exif_orientation(image)
    if image.mode == "F":
        raise ImageError("its pixel values are floats, which have no fixed range. Use integers")
    if image.mode.startswith("I"):
        pixel_values = np.asarray(image)
        if pixel_values.min() < 0 or pixel_values.max() > _MAX_UINT16:
            raise ImageError("its pixel values are negative or exceed 16 bits. Save it as uint16")
        return pixel_values.astype(np.uint16, copy=False)
    if image.has_transparency_data:
        return _composite_alpha(image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    image.load()  # Pillow applies a TIFF file's orientation as it loads
    transpose_method = _TRANSPOSE_BY_ORIENTATION.get(_read_exif_orientation(image))  # type: ignore[call-overload]
    return image if transpose_method is None else image.transpose(transpose_method)


def _composite_alpha(image: Image.Image) -> ImageArray:
    """Composite an RGBA image onto white, or onto black if it would be invisible on white."""
    if not image.getbbox():  # nothing is opaque: the fourth channel is padding, as in BGRx frames
        return np.asarray(image.convert("RGB"))

    def composite_onto(background_color: str) -> ImageArray:
        composite = Image.new("RGB", image.size, background_color)
        composite.paste(image, mask=image)
        return np.asarray(composite)

    white_composite = composite_onto("white")
    return white_composite if white_composite.min() < _MIN_BLANK_VALUE else composite_onto("black")


def _check_array(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` as height x width x channels, or raise if it is not an image."""
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise ImageError(
            f"an array must be uint8 or uint16, not {array.dtype}. "
            "Pass raw pixel values, such as 0 to 255: the model normalizes them"
        )
    if array.size in array.shape and has_image_signature(array.flat[:16].tobytes()):
        raise ImageError(
            f"the array of shape {array.shape} holds an encoded file, not pixels. "
            "Pass array.tobytes()"
        )
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
        raise ImageError(
            f"an array must be height x width, with 1, 3 or 4 channels last, not {array.shape}. "
            "For channels first, pass array.transpose(1, 2, 0)"
        )
    return array
