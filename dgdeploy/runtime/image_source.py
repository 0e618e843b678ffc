"""Input handling for `predict_many`: validating an iterable, and capturing its items."""

import gc
import io
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from types import FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dgdeploy.array_types import ImageArray
from dgdeploy.errors import DgdeployError, ImageError
from dgdeploy.runtime.image_decode import ImageInput

_MAX_BUFFERED_FILE_SIZE = 2**24  # a larger file is decoded at once, which bounds the memory
_THREAD_BOUND_TYPE_NAMES = frozenset(
    {"sqlite3.Connection", "sqlite3.Cursor", "itertools._tee", "_thread.RLock", "_thread._local"}
)
_MAX_REFERENCE_DEPTH = 6
_MAX_REFERENCE_COUNT = 2000  # at each depth
_MAX_REFERENT_COUNT = 100  # of each object


class EncodedImage(NamedTuple):
    """An image that no longer depends on its source, and that a worker has yet to decode."""

    content: ImageInput


LoadedImage = ImageArray | ImageError
PendingImage = EncodedImage | LoadedImage
Preprocess = Callable[[ImageInput], ImageArray]


def check_source(images: object) -> None:
    """Raise `DgdeployError` if `images` is one image, whose rows or lines would be iterated."""
    description = f"one {type(images).__name__}"
    if isinstance(images, np.ndarray):
        if images.dtype.kind in "OSU" or images.ndim > 3 or images.shape == (0,):
            return
        if images.ndim == 3 and images.shape[2] not in (1, 3, 4) and images.shape[0] != 3:
            return  # a stack of gray images
        description = f"one array of shape {images.shape}"
    elif not isinstance(
        images, str | bytes | bytearray | memoryview | os.PathLike | Image.Image | io.IOBase
    ):
        return
    raise DgdeployError(
        f"predict_many takes a list of images, not {description}. For one image, call predict."
    )


def is_finished_collection(images: Iterable[object]) -> bool:
    """Return whether all items exist already. A custom sequence may create them on access."""
    return type(images) in (list, tuple, set, frozenset, type({}.values()), np.ndarray)


def is_thread_bound(iterator: object) -> bool:
    """Return whether `iterator` refers to an object that another thread must not use."""
    instances = [iterator]
    for _ in range(_MAX_REFERENCE_DEPTH):
        base_types = {base for instance in instances for base in type(instance).__mro__}
        if _THREAD_BOUND_TYPE_NAMES & {f"{base.__module__}.{base.__name__}" for base in base_types}:
            return True
        referents = [referent for instance in instances for referent in _get_referents(instance)]
        instances = referents[:_MAX_REFERENCE_COUNT]
    return False


def _get_referents(instance: Any) -> list[object]:
    """Return the objects that `instance` holds, and the globals that a generator names."""
    if issubclass(type(instance), type | ModuleType | FunctionType):
        return []
    referents = gc.get_referents(instance)[:_MAX_REFERENT_COUNT]
    if type(instance) is GeneratorType and (frame := instance.gi_frame):
        referents += [frame.f_globals.get(name) for name in frame.f_code.co_names]
    return referents


def capture_image(image: ImageInput, preprocess: Preprocess, may_change: bool) -> PendingImage:
    """Read as much of `image` as its source could overwrite when the next item is requested.

    Args:
        image: The item that the source produced.
        preprocess: Converts an image to the model's input.
        may_change: Whether the source may rewrite a file that it has named.
    """
    if isinstance(image, bytes):
        return EncodedImage(image)
    if isinstance(image, bytearray | memoryview):
        return EncodedImage(bytes(image))
    if isinstance(image, str | os.PathLike):
        if not may_change:
            return EncodedImage(image)
        with suppress(OSError, ValueError):  # `load_image` reports the cause
            if Path(image).stat().st_size <= _MAX_BUFFERED_FILE_SIZE:
                buffer = io.BytesIO(Path(image).read_bytes())
                buffer.name = os.fspath(image)
                return EncodedImage(buffer)
    return load_image(EncodedImage(image), preprocess)


def load_image(image: PendingImage, preprocess: Preprocess) -> LoadedImage:
    """Return the model's input for `image`, or the error that reading it raised."""
    try:
        return preprocess(image.content) if isinstance(image, EncodedImage) else image
    except ImageError as error:
        return error
