"""Copies of one image: those that augmentation tools name, and source images in held-out data."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from dgdeploy.array_types import HashArray, IndexArray
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.near_duplicates import MAX_CLUSTER_SIZE, find_near_duplicates
from dgdeploy.data.subsets import get_base_domain

# NAME_jpg.rf.HASH.jpg. A second export repeats the suffix.
_ROBOFLOW_NAME = re.compile(r"(.+?)(?:_(jpe?g|png|bmp|webp|tiff?|gif|avif|heic))?[.-]rf[.-]\w{6}")
# DIRECTORY_original_NAME.jpg_UUID.jpg
_AUGMENTOR_NAME = re.compile(r".*?_original_(.+)_[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\.")
_OPERATION = (
    r"(?:aug(?:mented|mentation|ment)?|[hv]?flip(?:ped|lr|ud|_?[hv])?|mirror(?:ed)?"
    r"|rot(?:ated|ation|ate)?)(?:[-_]?[0-9]+)?"
)
_AFFIX = re.compile(rf"^(?:(?:aug|augmented|flipped|mirrored|rotated)[-_])|(?:[-_ ]{_OPERATION})+$")


def find_named_copies(index: DatasetIndex) -> Iterator[IndexArray]:
    """Yield the indices of each set of files, per class and domain, named after one original."""
    base_domains = [get_base_domain(name) for name in index.domains]
    indices_by_scope = defaultdict(list)
    for sample_index, (domain, label) in enumerate(
        zip(index.domain.tolist(), index.class_partition.tolist(), strict=True)
    ):
        indices_by_scope[base_domains[domain], label].append(sample_index)
    for indices in indices_by_scope.values():
        names = [
            index.paths[sample_index].rpartition("/")[2].casefold() for sample_index in indices
        ]
        for positions in _group_file_names(names):
            # A default name such as `image.jpg` is shared by unrelated uploads.
            if 1 < len(positions) <= min(MAX_CLUSTER_SIZE, len(indices) - 1):
                yield np.array([indices[position] for position in positions])


def _group_file_names(names: list[str]) -> Iterator[list[int]]:
    """Yield the positions in `names` of each original's copies, and of the original if present."""
    stems = [name.rpartition(".")[0] for name in names]
    stem_counts = Counter(stems)
    copies = defaultdict(list)
    for position, (name, stem) in enumerate(zip(names, stems, strict=True)):
        if match := _ROBOFLOW_NAME.match(name):
            copies[".".join(filter(None, match.groups()))].append(position)
        elif match := _AUGMENTOR_NAME.match(name):
            copies[match[1]].append(position)
        # An affix counts only if the original exists: `camera_aug_12` may be a date.
        elif (original := _AFFIX.sub("", stem)) != stem and original in stem_counts:
            copies[original].append(position)
    for position, (name, stem) in enumerate(zip(names, stems, strict=True)):
        for original in (name, stem):
            if original in copies:
                copies[original].append(position)
    yield from copies.values()


def find_source_copies(
    index: DatasetIndex, is_source: NDArray[np.bool_], near_duplicates: bool
) -> IndexArray:
    """Find the source image that each held-out image is a copy of.

    Args:
        index: Source and held-out images.
        is_source: Whether each image is in a source domain.
        near_duplicates: Whether near-duplicates and augmented copies count, or only equal pixels.

    Returns:
        For each image, the index of its source image. -1 for a source image or if there is none.
    """
    originals = find_equal_source_indices(index.pixel_hash, is_source)
    if near_duplicates and not is_source.all():
        for indices in chain(find_near_duplicates(index), find_named_copies(index)):
            if is_source[indices].any():
                unmatched_indices = indices[~is_source[indices] & (originals[indices] < 0)]
                originals[unmatched_indices] = indices[is_source[indices]][0]
    return originals


def find_equal_source_indices(hashes: HashArray, is_source: NDArray[np.bool_]) -> IndexArray:
    """Return, for each non-source image, a source image's index with the same hash, or -1."""
    source_indices = np.flatnonzero(is_source)
    source_indices = source_indices[np.argsort(hashes[source_indices])]
    positions = np.searchsorted(hashes[source_indices], hashes).clip(max=len(source_indices) - 1)
    nearest_indices = source_indices[positions]
    return np.where((hashes[nearest_indices] == hashes) & ~is_source, nearest_indices, -1)
