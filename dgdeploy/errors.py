"""The package's exception types."""

from collections.abc import Iterator
from contextlib import contextmanager

from dgdeploy.formatting import format_install_command


class DgdeployError(Exception):
    """Invalid input or a missing dependency. The message gives the cause and the fix."""


class ImageError(DgdeployError):
    """An input image cannot be read. Other images are unaffected."""


class ModelError(DgdeployError):
    """The model file, its backend or the device failed. No image is the cause."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert `ModuleNotFoundError` to a `DgdeployError` that says how to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = (
            f"This needs {error.name}, which is not installed. Run: {format_install_command(extra)}"
        )
        raise DgdeployError(message) from error
