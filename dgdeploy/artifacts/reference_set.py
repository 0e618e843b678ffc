"""The images and reference logits that a parity check compares a model file with."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from dgdeploy.array_types import FloatArray, HashArray, ImageArray
from dgdeploy.artifacts.model_store import ModelStore
from dgdeploy.data.corruptions import CORRUPTED_DOMAIN, corrupt_batches
from dgdeploy.data.index import DatasetIndex, find_hash_indices
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.card import ModelCard
from dgdeploy.runtime.frame import FrameConfig
from dgdeploy.runtime.pixels import PreprocessConfig

BatchReader = Callable[[DatasetIndex, PreprocessConfig, int], Iterator[ImageArray]]
"""Reads the images of an index in order, given the preprocessing and the batch size."""


@dataclass(frozen=True, eq=False)
class ReferenceSet:
    """Labelled evaluation images, and the checkpoint's logits for them."""

    store: ModelStore
    """The run or bundle that the set was loaded from."""
    index: DatasetIndex
    held_out: tuple[str, ...]
    logits: FloatArray
    """One row for each image of `index`."""
    read_batches: BatchReader
    training_index: DatasetIndex | None = None
    """The training images. A bundle has none."""
    corrupted: "ReferenceSet | None" = None
    """The corrupted copies, which a run stores if it has no held-out domain."""
    is_preprocessed: bool = False
    """Whether the images exist only at the model's input size, and not as the original files."""
    frame: FrameConfig | None = None
    """In a set for a frame file: the frames that `read_batches` yields, and `logits` are for."""
    note: str | None = None
    """How the images differ from those that the checkpoint was evaluated on."""

    def iter_batches(
        self, preprocess_config: PreprocessConfig, batch_size: int
    ) -> Iterator[ImageArray]:
        """Yield the images of `index` in order, as uint8 NHWC batches."""
        return self.read_batches(self.index, preprocess_config, batch_size)

    def check_model(self, model_name: str, card: ModelCard) -> None:
        """Raise `DgdeployError` unless `card` has this set's checkpoint and classes."""
        self.store.check_origin(model_name, card)
        if card.classes != self.index.classes:
            raise DgdeployError(
                f"The classes in {model_name} differ from those in {self.store.directory}. "
                "Export it again."
            )

    def with_corrupted_copies(self, file_hashes: HashArray, logits: FloatArray) -> "ReferenceSet":
        """Return a copy of this set with `corrupted` filled in.

        Args:
            file_hashes: The hashes of the images in `index` that have a corrupted copy.
            logits: The checkpoint's logits for those copies.
        """
        original_index = self.index.select_images(
            find_hash_indices(file_hashes, self.index.file_hash.tolist())
        )

        def read_corrupted_batches(
            index: DatasetIndex, preprocess_config: PreprocessConfig, batch_size: int
        ) -> Iterator[ImageArray]:
            batches = self.read_batches(index, preprocess_config, batch_size)
            return corrupt_batches(batches, index.file_hash)

        corrupted = ReferenceSet(
            store=self.store,
            index=original_index.as_domain(CORRUPTED_DOMAIN),
            held_out=(),
            logits=logits,
            read_batches=read_corrupted_batches,
            is_preprocessed=True,
        )
        return replace(self, corrupted=corrupted)
