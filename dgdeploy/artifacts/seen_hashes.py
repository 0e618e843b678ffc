"""The content hashes of the images that a model has seen. Bundles and model cards store them."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.split import EXCLUDED, PSEUDO_LABELLED, TRAIN, VALIDATION, Split

_HASH_DTYPE = "<u8"


class SeenHashes(msgspec.Struct, frozen=True, kw_only=True):
    """Sets of file hashes and group hashes, each as little-endian uint64 values.

    The group hash of an image that has no named group is a pixel hash, so it also matches a copy
    with other metadata or in another lossless format.
    """

    trained: bytes = b""
    """Training images, and the held-out copies of source images that the split excluded."""
    adapted: bytes = b""
    """The frames of a site that `adapt` used, with or without labels."""
    validation: bytes = b""
    """Source validation images. They selected the epoch and fitted the temperature."""
    is_complete: bool = True
    """False if only `adapted` is known."""

    @classmethod
    def from_split(cls, split: Split) -> "SeenHashes":
        """Return the hashes of the images that a run with `split` has seen."""
        index = split.index
        is_site_frame = index.is_adapted | (split.role == PSEUDO_LABELLED)

        def encode_hashes(mask: NDArray[np.bool_]) -> bytes:
            hashes = np.union1d(index.file_hash[mask], index.group[mask])
            return hashes.astype(_HASH_DTYPE).tobytes()

        # Only its file hash identifies a copy: its group may also hold unseen images.
        copy_hashes = index.file_hash[split.role == EXCLUDED].astype(_HASH_DTYPE).tobytes()
        return cls(
            trained=encode_hashes(~is_site_frame & (split.role == TRAIN)) + copy_hashes,
            adapted=encode_hashes(is_site_frame & split.is_source),
            validation=encode_hashes(~is_site_frame & (split.role == VALIDATION)),
        )


def match_hashes(index: DatasetIndex, encoded_hashes: bytes) -> NDArray[np.bool_]:
    """Return whether each image's file hash or pixel hash is in a field of `SeenHashes`.

    Group names are not compared, because two sites may both have a `clip1`.
    """
    hashes = np.frombuffer(encoded_hashes, _HASH_DTYPE)
    return np.isin(index.file_hash, hashes) | np.isin(index.pixel_hash, hashes)
