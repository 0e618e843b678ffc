"""Reading of image files, each verified against its recorded hash."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from dgdeploy.array_types import HashArray, ImageArray
from dgdeploy.data.index import DatasetIndex, compute_hash64
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.concurrency import iter_batches, map_inline_while_fast, ordered_map
from dgdeploy.runtime.pixels import PreprocessConfig, to_pixels

_MOVED_DATA_HINT = "If the images have moved, pass their directory with --data."


@dataclass(frozen=True, eq=False)
class ImageSource:
    """A sequence of image files with known hashes."""

    get_path: Callable[[int], Path]
    """Maps an index to the file's path."""
    file_hash: HashArray
    """The expected `compute_hash64` of each file."""
    preprocess_config: PreprocessConfig
    hint: str = _MOVED_DATA_HINT
    """The last sentence of the error for a missing or modified file."""

    @classmethod
    def from_index(
        cls, dataset_index: DatasetIndex, preprocess_config: PreprocessConfig
    ) -> "ImageSource":
        """Return the source of the original files of `dataset_index`."""
        return cls(dataset_index.get_path, dataset_index.file_hash, preprocess_config)

    def read(self, index: int) -> ImageArray:
        """Read, verify and preprocess one image. Thread-safe.

        Returns:
            A uint8 array of shape (height, width, 3).

        Raises:
            DgdeployError: The file is unreadable, or its hash differs from `file_hash[index]`.
        """
        return to_pixels(self.read_content(index), self.preprocess_config)

    def read_content(self, index: int) -> bytes:
        """Return the verified content of one file. The errors are those of `read`."""
        path = self.get_path(index)
        try:
            content = path.read_bytes()
        except OSError as error:
            raise DgdeployError(f"Cannot read {path}: {error.strerror}. {self.hint}") from error
        if compute_hash64(content) != int(self.file_hash[index]):
            raise DgdeployError(f"{path} has changed since it was indexed. {self.hint}")
        return content

    def iter_batches(self, batch_size: int) -> Iterator[ImageArray]:
        """Yield all images in order as uint8 NHWC batches. Threads decode large images."""
        indices = iter(range(len(self.file_hash)))
        images = chain(map_inline_while_fast(self.read, indices), ordered_map(self.read, indices))
        return map(np.stack, iter_batches(images, batch_size))
