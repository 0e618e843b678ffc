"""Opening an image file, with the supported formats and the size limits."""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from PIL import Image

from dgdeploy.errors import DgdeployError, require_extra

MAX_PIXEL_COUNT = 175_000_000  # just below Pillow's own limit
MAX_FILE_BYTES = 2_000_000_000

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".pgm", ".ppm", ".pnm"}
    | {".tif", ".tiff", ".webp", ".avif", ".heic", ".heif", ".hif"}
)
# Pillow tries only these decoders, because some others start external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_SIGNATURE_PATTERN = re.compile(
    rb"\xff\xd8\xff|\x89PNG|BM.{4}\0{4}|GIF8|P[1-6]\s|II[*+]\0|MM\0[*+]|RIFF|.{4}ftyp", re.DOTALL
)
_READ_CHUNK_SIZE = 2**20
_MAX_PRELOADED_FILE_BYTES = 2**20
_TOO_MANY_PIXELS_MESSAGE = (
    f"it exceeds the limit of {MAX_PIXEL_COUNT // 10**6} megapixels. Reduce its size"
)

# Pillow warns above 89 megapixels, which inspection cameras exceed. The filter is process-wide,
# because `warnings.catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@contextmanager
def open_image(source: str | os.PathLike[str] | bytes) -> Iterator[Image.Image]:
    """Open a path or an encoded file, and yield the image before its pixels are decoded.

    The format is detected from the content, not from the file name.

    Raises:
        DgdeployError: The file is empty, damaged, unsupported or too large.
    """
    with _open_source(source) as file:
        size = file.seek(0, os.SEEK_END)
        if size > MAX_FILE_BYTES:
            raise DgdeployError(
                f"it exceeds the limit of {MAX_FILE_BYTES // 10**9} GB. Reduce its size"
            )
        try:
            image = Image.open(file, formats=_select_formats(file))
        except Image.DecompressionBombError as error:
            raise DgdeployError(_TOO_MANY_PIXELS_MESSAGE) from error
        except Image.UnidentifiedImageError as error:
            reason = "it is damaged, or not in a supported format" if size else "it is empty"
            raise DgdeployError(reason) from error
        with image:
            if image.width * image.height > MAX_PIXEL_COUNT:
                raise DgdeployError(_TOO_MANY_PIXELS_MESSAGE)
            yield image


def has_image_signature(header: bytes) -> bool:
    """Return whether `header` is the start of a file in a supported format."""
    return _SIGNATURE_PATTERN.match(header) is not None


def read_file_object(file: IO[bytes]) -> bytes:
    """Read `file` from its start if it is seekable, as Pillow does, and leave it open.

    Reading stops after `MAX_FILE_BYTES`, which `open_image` then reports.
    """
    if isinstance(file, io.TextIOBase):
        raise DgdeployError("the file is open in text mode. Open it with mode 'rb'")
    with suppress(AttributeError, OSError):  # a pipe or a network response
        file.seek(0)
    buffer = io.BytesIO()
    while buffer.tell() <= MAX_FILE_BYTES and (chunk := file.read(_READ_CHUNK_SIZE)):
        buffer.write(chunk)
    return buffer.getvalue()


def _open_source(source: str | os.PathLike[str] | bytes) -> IO[bytes]:
    """Open `source`. A small file is read whole, which saves Pillow's seeks and short reads."""
    if isinstance(source, bytes):
        return io.BytesIO(source)
    path = source if isinstance(source, Path) else Path(source)  # a copy would be parsed again
    if 0 < path.stat().st_size <= _MAX_PRELOADED_FILE_BYTES:  # a device or a pipe has size 0
        return io.BytesIO(path.read_bytes())
    return path.open("rb")


def _select_formats(file: IO[bytes]) -> tuple[str, ...]:
    """Return the Pillow formats to try. The HEIC and AVIF decoders are loaded only on demand."""
    file.seek(4)
    box_type = file.read(4)
    brand = file.read(4)
    if box_type == b"ftyp" and brand in _HEIF_BRANDS:
        with require_extra("heic"):
            import pillow_heif
        if "HEIF" not in Image.OPEN:
            pillow_heif.register_heif_opener()
        return ("HEIF",)
    if box_type == b"ftyp" and ".avif" in Image.registered_extensions():
        return ("AVIF",)
    return _FORMATS
