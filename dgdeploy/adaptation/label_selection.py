"""Selection of the frames that best represent a site, by greedy facility location."""

import heapq
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgdeploy.array_types import FloatArray

# Embeddings this similar are near-duplicates, even in a cluster too large to be grouped.
_MAX_SIMILARITY = 0.999


def select_representatives(
    embeddings: FloatArray, count: int, clusters: NDArray[Any], is_selected: NDArray[np.bool_]
) -> list[int]:
    """Greedily maximize the sum of each image's cosine similarity to its nearest selected image.

    Memory is quadratic in the image count, which the caller limits. Ties go to the lowest index.

    Args:
        embeddings: One row per image, of any norm.
        count: The number of images to select.
        clusters: A code per image that near-duplicates share. At most one of them is selected.
        is_selected: Whether each image was selected earlier.

    Returns:
        The indices of the new images in the order of selection. There are fewer than `count` if
        all other images are near-duplicates of selected ones.
    """
    norms = np.linalg.norm(embeddings, axis=1, keepdims=True)
    unit_vectors = embeddings / norms.clip(min=np.finfo(np.float32).tiny)
    similarity = unit_vectors @ unit_vectors.T
    coverage = similarity[is_selected].max(axis=0, initial=-1)
    used_clusters = set(clusters[is_selected].tolist())
    # A gain can only decrease, so a stale gain is an upper bound (Minoux's lazy evaluation).
    heap = [(-np.inf, index) for index in range(len(embeddings))]
    indices: list[int] = []
    while heap and len(indices) < count:
        _, index = heapq.heappop(heap)
        if clusters[index].item() in used_clusters or coverage[index] > _MAX_SIMILARITY:
            continue
        gain = float((similarity[index] - coverage).clip(min=0).sum(dtype=np.float64))
        if heap and (-gain, index) > heap[0]:
            heapq.heappush(heap, (-gain, index))
            continue
        indices.append(index)
        used_clusters.add(clusters[index].item())
        coverage = np.maximum(coverage, similarity[index])
    return indices
