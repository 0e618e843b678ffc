"""Near-duplicates: re-encoded, resized, mirrored or rotated copies, and the frames of a burst.

A small distance is not sufficient, because a fixed camera's images are all close. A cluster of
near-duplicates is close and also isolated: the nearest other image is several times further away
than its members are from each other.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgdeploy.array_types import IndexArray
from dgdeploy.data.index import DatasetIndex, group_indices_by

MAX_THUMBNAIL_DISTANCE = 8.0  # RMS difference of two thumbnails, in 8-bit pixel values
MAX_REORIENTED_DISTANCE = 3.0  # lower, because eight orientations give more chance matches
MIN_ISOLATION_RATIO = 3.0
MAX_CLUSTER_SIZE = 100
_ROUNDING_DISTANCE = 0.25  # RMS difference of equal thumbnails after rounding to uint8
_MAX_BLOCK_SIZE = 512
_PASS_COUNT = 3
_PROJECTION_SAMPLE_COUNT = 8


def find_near_duplicates(index: DatasetIndex) -> Iterator[IndexArray]:
    """Yield the indices of each near-duplicate cluster within a class. Clusters may overlap."""
    if index.image_stats is None:
        return
    thumbnails = index.image_stats["thumbnail"]
    max_sizes = compute_max_cluster_sizes(index)
    for indices in group_indices_by(index.class_partition).values():
        for cluster in _find_clusters(thumbnails[indices]):
            if len(cluster) <= max_sizes[indices[cluster]].max():
                yield indices[cluster]


def _find_clusters(thumbnails: NDArray[np.uint8]) -> Iterator[IndexArray]:
    """Yield clusters of thumbnails as they are, and then clusters in any orientation."""
    from scipy.spatial.distance import pdist

    # The mean over all orientations is the same for a copy, so the copy is in the same block.
    total = np.zeros(thumbnails.shape, np.uint16)
    for oriented in _iter_orientations(thumbnails):
        total += oriented
    searches = (
        (thumbnails, pdist, MAX_THUMBNAIL_DISTANCE),
        ((total // 8).astype(np.uint8), _compute_reoriented_distances, MAX_REORIENTED_DISTANCE),
    )
    for block_keys, compute_distances, max_distance in searches:
        generator = np.random.default_rng(0)
        # A block boundary may separate a pair, but rarely in every pass.
        for _ in range(1 if len(thumbnails) <= _MAX_BLOCK_SIZE else _PASS_COUNT):
            for block in _partition_into_blocks(block_keys, np.arange(len(thumbnails)), generator):
                if len(block) < 3:
                    continue
                distances = compute_distances(_subtract_mean(thumbnails[block]))
                for cluster in _find_isolated_clusters(
                    distances / np.sqrt(thumbnails.shape[1]), max_distance
                ):
                    yield block[cluster]


def _iter_orientations(thumbnails: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield the flattened square `thumbnails` in each of the 8 mirrored and rotated forms."""
    side = math.isqrt(thumbnails.shape[1])
    squares = thumbnails.reshape(-1, side, side)
    for mirrored in (squares, squares[:, :, ::-1]):
        for quarter_turns in range(4):
            yield np.rot90(mirrored, quarter_turns, (1, 2)).reshape(thumbnails.shape)


def _compute_reoriented_distances(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return condensed Euclidean distances, each the minimum over all orientations."""
    products = np.full((len(points), len(points)), -np.inf)
    for oriented in _iter_orientations(points):
        np.maximum(products, points @ oriented.T, out=products)
    squared_norms = (points**2).sum(1)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * products
    distances: NDArray[np.float64] = np.sqrt(squared_distances.clip(min=0))
    return distances[np.triu_indices(len(points), 1)]


def compute_max_cluster_sizes(index: DatasetIndex) -> IndexArray:
    """Return each image's cluster size limit. A larger cluster is typical of its stratum."""
    _, stratum, sizes = np.unique(index.stratum, return_inverse=True, return_counts=True)
    return (sizes // 3).clip(3, MAX_CLUSTER_SIZE)[stratum]


def _subtract_mean(thumbnails: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Subtract each thumbnail's mean, so that distances are invariant to exposure."""
    return thumbnails - thumbnails.mean(1, keepdims=True)


def _partition_into_blocks(
    thumbnails: NDArray[np.uint8], indices: IndexArray, generator: np.random.Generator
) -> Iterator[IndexArray]:
    """Yield the leaves of a random projection tree, each small enough to compare pairwise."""
    if len(indices) <= _MAX_BLOCK_SIZE:
        yield indices
        return
    weights = generator.normal(size=_PROJECTION_SAMPLE_COUNT)
    direction = weights @ _subtract_mean(
        thumbnails[generator.choice(indices, _PROJECTION_SAMPLE_COUNT)]
    )
    order = np.argsort(np.einsum("ij,j", thumbnails[indices], direction), kind="stable")
    for half in np.array_split(indices[order], 2):
        yield from _partition_into_blocks(thumbnails, half, generator)


def _find_isolated_clusters(
    distances: NDArray[np.float64], max_distance: float
) -> Iterator[list[int]]:
    """Yield single-linkage clusters whose parent merges at a much larger distance."""
    from scipy.cluster.hierarchy import linkage

    merges = linkage(distances, "single")
    leaf_count = len(merges) + 1
    children = merges[:, :2].astype(int)
    merge_distances = merges[:, 2]
    sizes = merges[:, 3]
    parent_distances = np.zeros(2 * leaf_count - 1)  # 0 for the root, which is never isolated
    parent_distances[children] = merge_distances[:, None]
    is_isolated = (
        parent_distances[leaf_count:] > MIN_ISOLATION_RATIO * merge_distances + _ROUNDING_DISTANCE
    )
    is_cluster = is_isolated & (merge_distances <= max_distance) & (sizes <= MAX_CLUSTER_SIZE)
    for merge in np.flatnonzero(is_cluster):
        nodes = [leaf_count + int(merge)]
        for node in nodes:
            if node >= leaf_count:
                nodes.extend(children[node - leaf_count])
        yield [node for node in nodes if node < leaf_count]
