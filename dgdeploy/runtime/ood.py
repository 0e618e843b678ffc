"""Out-of-distribution detection, by the distance of an embedding from the training data."""

from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

OOD_FALSE_POSITIVE_RATE = 0.05
"""The fraction of source validation images whose distance exceeds the threshold."""


class OodDetector(msgspec.Struct, frozen=True, dict=True):
    """Cluster centers of the training embeddings and a distance threshold, stored in the card."""

    centers: tuple[bytes, ...] = msgspec.field(name="centres")
    """Unit vectors, as little-endian float16."""
    median_distance: float = msgspec.field(name="typical")
    """The median distance in source validation."""
    threshold: float = msgspec.field(name="limit")
    """The distance above which an image is out of distribution."""

    def compute_distances(self, embeddings: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the cosine distance from each of `embeddings` to its nearest center."""
        max_similarity: NDArray[np.float32] = (
            l2_normalize(embeddings) @ self._center_matrix.T
        ).max(-1)
        return 1 - max_similarity

    @cached_property
    def _center_matrix(self) -> NDArray[np.float32]:
        centers = [np.frombuffer(center, "<f2") for center in self.centers]
        return l2_normalize(np.array(centers, np.float32))


def l2_normalize(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return `vectors` scaled to length 1 along the last axis. A zero vector stays zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / lengths.clip(min=1e-30), np.float32)
