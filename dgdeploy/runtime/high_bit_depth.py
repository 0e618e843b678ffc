"""Samples of more than 8 bits: reading those that Pillow truncates, and finding their bit depth."""

import re
import struct
import sys
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from dgdeploy.errors import ImageError

MAX_AMBIGUOUS_BIT_DEPTH = 14
"""Samples that fit in this many bits may be a 10-, 12- or 14-bit image, or a dark 16-bit one."""

# Pillow keeps the high byte of a 16-bit color sample. The opposite byte order gives the low byte.
_OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTE_RAW_MODES = {
    f"{mode};16{order}": f"{mode};16{opposite_order}"
    for mode in ("RGB", "RGBA", "RGBX")
    for order, opposite_order in _OPPOSITE_BYTE_ORDERS.items()
}
_PNG_SIGNATURE_SIZE = 8


def resolve_sample_depth(max_value: int, bit_depth: int | None) -> int:
    """Return the bit depth of uint16 samples up to `max_value`, given the model's `bit_depth`.

    Raises:
        ImageError: `bit_depth` is None, and `max_value` does not prove a depth of 16.
    """
    if bit_depth is None and 0 < max_value.bit_length() <= MAX_AMBIGUOUS_BIT_DEPTH:
        raise ImageError(
            f"its samples are uint16 with a maximum of {max_value}, and the model does not record "
            "their bit depth. Give the camera's bit depth, as in Classifier(path, bit_depth=12), "
            "`dgdeploy predict --bit-depth 12` or the recipe's data.bit_depth"
        )
    return bit_depth or 16


def get_tile_arguments(image: Image.Image) -> tuple[object, ...]:
    """Return the decoder arguments, raw mode first. A loaded image has the raw mode None."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or not image.fp:
        return (None,)
    arguments = image.tile[0][3]
    return arguments if isinstance(arguments, tuple) else (arguments,)


def read_declared_depth(image: Image.Image) -> int | None:
    """Return the depth of Pillow's uint16 samples if a PGM or TIFF header determines it."""
    arguments = get_tile_arguments(image)
    if image.format == "TIFF" and arguments[0] == "I;12":
        return 12
    # Pillow scales to 65535. Writers use a maxval of 65535 for unscaled samples of any depth.
    if image.format == "PPM" and image.mode == "I" and arguments[1:] not in ((), (65535,)):
        return 16
    return None


def read_significant_bits(image: Image.Image) -> int | None:
    """Return the value of a 16-bit PNG file's sBIT chunk, if it is from 8 to 15."""
    if image.format != "PNG" or ";16" not in str(get_tile_arguments(image)[0]):
        return None
    file: IO[bytes] = image.fp  # type: ignore[attr-defined]
    offset = _PNG_SIGNATURE_SIZE
    while True:
        file.seek(offset)
        size, chunk_type = struct.unpack(">I4s", file.read(8))
        if chunk_type == b"IDAT":
            return None
        if chunk_type == b"sBIT" and size:
            bit_count = file.read(1)[0]
            return bit_count if 8 <= bit_count < 16 else None
        offset += size + 12  # the length, type and CRC have 4 bytes each


def infer_png_depth(samples: NDArray[np.uint16], significant_bits: int) -> int | None:
    """Return the depth of a PNG file that has an sBIT chunk, or None if it is ambiguous.

    The specification scales samples to 16 bits, but some writers store them unscaled.
    """
    if int(samples.max()) >> significant_bits:
        return 16
    scale = 65535 / (2**significant_bits - 1)
    scaling_error = np.abs(samples - np.rint(samples / scale) * scale)
    return significant_bits if scaling_error.max() > 1 else None


def read_ppm_samples(image: Image.Image) -> NDArray[np.uint16] | None:
    """Return the samples of a color PPM file with a maxval of 65535, else None."""
    if image.format != "PPM" or get_tile_arguments(image) != ("RGB", 65535):
        return None
    assert isinstance(image, ImageFile.ImageFile)
    assert image.fp
    decoder_name, _, offset, _ = image.tile[0]
    sample_count = image.height * image.width * 3
    image.fp.seek(offset)
    if decoder_name == "ppm_plain":
        samples = np.array(re.sub(rb"#[^\r\n]*", b"", image.fp.read()).split(), np.uint16)
    else:
        samples = np.frombuffer(image.fp.read(2 * sample_count), ">u2").astype(np.uint16)
    if samples.size < sample_count:
        raise ImageError("the file is truncated")
    return samples[:sample_count].reshape(image.height, image.width, 3)


def read_low_bytes(image: Image.Image) -> Image.Image | None:
    """Return the low byte of each sample of a 16-bit color PNG or TIFF file, else None."""
    raw_mode = get_tile_arguments(image)[0]
    is_gray_alpha = raw_mode == "LA;16B"
    low_raw_mode = "RGBA" if is_gray_alpha else _LOW_BYTE_RAW_MODES.get(str(raw_mode))
    if image.format not in ("PNG", "TIFF") or low_raw_mode is None:
        return None
    assert isinstance(image, ImageFile.ImageFile)
    assert image.fp
    low_image = Image.open(image.fp, formats=[image.format])
    low_image.seek(image.tell())
    low_image.tile = [
        tile._replace(args=(low_raw_mode, *(tile[3][1:] if isinstance(tile[3], tuple) else ())))
        for tile in image.tile
    ]
    low_image.load()
    if is_gray_alpha:  # the four bands are the high and low bytes of gray, then of alpha
        _, gray, _, alpha = low_image.split()
        low_image.paste(Image.merge("RGBA", (gray, gray, gray, alpha)))
    return low_image
