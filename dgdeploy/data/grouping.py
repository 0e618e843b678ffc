"""Grouping of images that are not independent, so that a split keeps them together."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from dgdeploy.array_types import HashArray, IndexArray
from dgdeploy.data.copies import find_named_copies
from dgdeploy.data.index import DatasetIndex, Sample
from dgdeploy.data.issues import IssueCollector
from dgdeploy.data.near_duplicates import compute_max_cluster_sizes, find_near_duplicates
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import normalize_name


def group_by_name(samples: list[Sample], pattern: str, issues: IssueCollector) -> None:
    """Group each domain's ungrouped samples in place, by the match of `pattern` in their names."""
    try:
        search = re.compile(normalize_name(pattern)).search
    except re.error as error:
        raise DgdeployError(
            f"data.group_pattern = '{pattern}' is not a regular expression: {error}."
        ) from error
    ungrouped_indices = [
        sample_index for sample_index, sample in enumerate(samples) if sample.group is None
    ]
    unmatched_paths = []
    for sample_index in ungrouped_indices:
        sample = samples[sample_index]
        if match := search(normalize_name(sample.path.rpartition("/")[2])):
            name = "/".join(match.groups("")) or match[0]
            samples[sample_index] = sample._replace(group=f"{sample.domain}/{name}")
        else:
            unmatched_paths.append(sample.path)
    if len(unmatched_paths) == len(ungrouped_indices):
        issues.add_error(
            f"data.group_pattern = '{pattern}' matches none of these names:", unmatched_paths
        )
    else:
        issues.add_warning(
            "data.group_pattern does not match these names, so they are ungrouped:", unmatched_paths
        )


def merge_groups(index: DatasetIndex, near_duplicates: bool) -> HashArray:
    """Merge groups that contain identical images or, if `near_duplicates`, similar ones.

    Returns:
        For each image, the minimum group hash in its merged group.
    """
    edges = [_link_equal_values(index.group), _link_equal_values(index.pixel_hash)]
    if near_duplicates:
        edges.append(_link_near_duplicates(index))
        edges += [_link_consecutive(indices) for indices in find_named_copies(index)]
    component = _label_components(len(index), edges)
    min_hashes = np.full(len(index), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(min_hashes, component, index.group)
    return min_hashes[component]


def _link_near_duplicates(index: DatasetIndex) -> IndexArray:
    """Return edges within clusters, dropping chains of clusters that exceed the size limit."""
    edges = [_link_consecutive(indices) for indices in find_near_duplicates(index)]
    component = _label_components(len(index), edges)
    max_sizes = np.zeros(len(index), np.int64)
    np.maximum.at(max_sizes, component, compute_max_cluster_sizes(index))
    kept_indices = np.flatnonzero(np.bincount(component)[component] <= max_sizes[component])
    return kept_indices[_link_equal_values(component[kept_indices])]


def _link_consecutive(indices: IndexArray) -> IndexArray:
    """Return the edges between consecutive `indices`, with shape (2, edge count)."""
    return np.stack([indices[:-1], indices[1:]])


def _link_equal_values(values: HashArray | IndexArray) -> IndexArray:
    """Return edges that connect all indices with equal values, with shape (2, edge count)."""
    order = np.argsort(values, kind="stable")
    pairs = _link_consecutive(order)
    return pairs[:, values[pairs[0]] == values[pairs[1]]]


def _label_components(node_count: int, edges: Iterable[IndexArray]) -> IndexArray:
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    pairs = np.concatenate([np.empty((2, 0), np.int64), *edges], axis=1)
    graph = coo_matrix((np.ones(pairs.shape[1], bool), tuple(pairs)), (node_count, node_count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def cluster_near_duplicates(index: DatasetIndex) -> HashArray:
    """Return a hash per image that its near-duplicates share. Named groups are ignored."""
    return merge_groups(replace(index, group=index.pixel_hash), near_duplicates=True)
