"""The base class of `Run` and `Bundle`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar
from zipfile import BadZipFile

import msgspec

from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.model_directory import ModelDirectory
from dgdeploy.data.index import DatasetIndex
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.card import ModelCard

if TYPE_CHECKING:
    from dgdeploy.artifacts.reference_set import ReferenceSet

_READ_ERRORS = (OSError, ValueError, KeyError, EOFError, BadZipFile, msgspec.DecodeError)


class ModelStore(ModelDirectory, ABC):
    """The model files of one checkpoint, with the reference data that verifies them."""

    _RECOVERY_HINT: ClassVar[str]
    """The sentence that tells the user how to replace a damaged file."""

    @property
    @abstractmethod
    def checkpoint_sha256(self) -> str:
        """The SHA-256 of the checkpoint that computed the reference logits."""

    @abstractmethod
    def load_evaluation_index(self, data: PathLike | None = None) -> DatasetIndex:
        """Return the index of the evaluation images. `data` is their directory, if they moved."""

    @abstractmethod
    def load_reference_set(self, data: PathLike | None = None) -> "ReferenceSet":
        """Return the evaluation images with the checkpoint's logits. No image is read yet.

        Args:
            data: The directory of the original images, if they have moved.

        Raises:
            DgdeployError: If a stored file is missing or damaged.
        """

    def check_origin(self, model_name: str, card: ModelCard) -> None:
        """Raise `DgdeployError` unless `card` names this store's checkpoint."""
        if card.provenance.checkpoint_sha256 != self.checkpoint_sha256:
            raise DgdeployError(
                f"{model_name} was exported from another checkpoint than the one in "
                f"{self.directory}. Pass its own run with --run."
            )

    @contextmanager
    def _translate_read_errors(self, path: Path) -> Iterator[None]:
        """Convert a failure to read or decode `path` to a `DgdeployError` that names it."""
        try:
            yield
        except _READ_ERRORS as error:
            reason = getattr(error, "strerror", None) or error
            raise DgdeployError(
                f"{path} is missing or damaged ({reason}). {self._RECOVERY_HINT}"
            ) from error
