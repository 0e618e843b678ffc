"""The split of an adapted run: its parent's images, plus a site's frames."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain, compress

import numpy as np
from numpy.typing import NDArray

from dgdeploy.array_types import IndexArray
from dgdeploy.data.index import (
    DatasetIndex,
    Sample,
    format_adapted_domain,
)
from dgdeploy.data.split import EXCLUDED, HELD_OUT, PSEUDO_LABELLED, TRAIN, VALIDATION, Split
from dgdeploy.errors import DgdeployError
from dgdeploy.utils.filesystem import make_relative

MIN_LABEL_COUNT_FOR_VALIDATION = 150
"""With fewer labels, a validation subset is too small to tell anything, and costs accuracy."""
_VALIDATION_FRACTION = 0.2
_UNUSED = -1  # the role of a frame that is not in the split


@dataclass(frozen=True, eq=False)
class SiteSplit:
    """A split in which the frames of the site are marked."""

    split: Split
    """Until `with_pseudo_labels`, the labels of unlabelled frames are placeholders."""
    is_site: NDArray[np.bool_]
    """Whether each image is one of the frames, as opposed to one of the parent's images."""

    def list_indices(self, role: int, *, is_site: bool) -> IndexArray:
        """Return the indices of the frames, or of the parent's images, that have `role`."""
        return np.flatnonzero((self.split.role == role) & (self.is_site == is_site))

    def with_pseudo_labels(self, pseudo_labels: IndexArray) -> "SiteSplit":
        """Return a copy in which the unlabelled frames have the classes `pseudo_labels`."""
        label = self.split.index.label.copy()
        label[self.list_indices(PSEUDO_LABELLED, is_site=True)] = pseudo_labels
        index = replace(self.split.index, optional_label=label)
        return SiteSplit(Split(index, self.split.role), self.is_site)


def build_site_split(
    parent_split: Split, frames: DatasetIndex, labels: Mapping[int, str], max_frame_count: int
) -> SiteSplit:
    """Add `frames` to a parent's split.

    A frame that is one of the parent's source images stays one. One that the parent
    held out is no longer scored, and neither are its near-duplicates.

    Args:
        parent_split: The split of the run that is adapted.
        frames: The site's images, with their groups.
        labels: The class name of each labelled frame, by its index in `frames`.
        max_frame_count: The most unlabelled frames to use. They are chosen by hash.

    Raises:
        DgdeployError: If the parent's source images include every frame.
    """
    parent = parent_split.index
    is_labelled = np.isin(np.arange(len(frames)), list(labels))
    # An earlier adaptation's image gives way to the same frame, unless that would lose its label.
    is_replaced = (parent_split.role == PSEUDO_LABELLED) & _find_copies(parent, frames)
    is_relabelled = _find_copies(parent, frames.select_images(is_labelled))
    is_replaced |= parent.is_adapted & (parent_split.role == TRAIN) & is_relabelled
    is_known = _find_copies(frames, parent.select_images(parent_split.is_source & ~is_replaced))
    is_known |= _find_related(frames, parent_split.validation)
    if is_known.all():
        raise DgdeployError(
            f"All {len(frames):,} images in {frames.root} are the run's own labelled images, or "
            "share a group with its validation images. Pass the new site's frames in --data."
        )

    frame_roles = np.where(is_labelled, TRAIN, PSEUDO_LABELLED).astype(np.int8)
    frame_roles[is_known] = _UNUSED
    _reserve_validation_frames(frames, frame_roles, _find_related(frames, parent_split.train))
    unlabelled = np.flatnonzero(frame_roles == PSEUDO_LABELLED)
    frame_roles[unlabelled[np.argsort(frames.file_hash[unlabelled])[max_frame_count:]]] = _UNUSED
    is_used = frame_roles != _UNUSED

    used_frames = frames.select_images(is_used)
    parent_roles = parent_split.role.copy()
    parent_roles[(parent_roles == HELD_OUT) & _find_related(parent, used_frames)] = EXCLUDED
    is_kept = ~_find_copies(parent, used_frames)
    if not (parent_roles == HELD_OUT).any():  # an excluded image would keep its domain held out
        is_kept &= parent_roles != EXCLUDED

    frame_samples = _list_frame_samples(frames, labels, parent)
    samples = chain(compress(_list_samples(parent), is_kept), compress(frame_samples, is_used))
    index = DatasetIndex.from_samples(
        parent.root.resolve(),
        list(samples),
        np.concatenate([parent.file_hash[is_kept], frames.file_hash[is_used]]),
        np.concatenate([parent.group[is_kept], frames.group[is_used]]),
    )
    role = np.concatenate([parent_roles[is_kept], frame_roles[is_used]])
    return SiteSplit(Split(index, role), np.arange(len(index)) >= is_kept.sum())


def _find_copies(index: DatasetIndex, others: DatasetIndex) -> NDArray[np.bool_]:
    """Return whether each image of `index` has the same file content as one of `others`."""
    return np.isin(index.file_hash, others.file_hash)


def _find_related(index: DatasetIndex, others: DatasetIndex) -> NDArray[np.bool_]:
    """Return whether each image of `index` shares a group with one of `others` or its copy."""
    groups = np.concatenate([others.group, index.group[_find_copies(index, others)]])
    return np.isin(index.group, groups)


def _reserve_validation_frames(
    frames: DatasetIndex, roles: NDArray[np.int8], was_trained_on: NDArray[np.bool_]
) -> None:
    """Change `roles` so that a fifth of the labelled frames are only scored, if there are enough.

    Whole groups are reserved, and none that the parent has trained on.
    """
    is_labelled = roles == TRAIN
    if is_labelled.sum() < MIN_LABEL_COUNT_FOR_VALIDATION:
        return
    is_eligible = is_labelled & ~was_trained_on
    groups, sizes = np.unique(frames.group[is_eligible], return_counts=True)
    order = np.random.default_rng(0).permutation(len(groups))
    fits = np.cumsum(sizes[order]) <= _VALIDATION_FRACTION * is_labelled.sum()
    is_reserved = np.isin(frames.group, groups[order][fits])
    roles[is_reserved] = _UNUSED
    roles[is_reserved & is_labelled] = VALIDATION


def _list_samples(index: DatasetIndex) -> list[Sample]:
    return [
        Sample(path, index.classes[label], index.domains[domain], index.contexts[context])
        for path, label, domain, context in zip(
            index.paths, index.label, index.domain, index.context, strict=True
        )
    ]


def _list_frame_samples(
    frames: DatasetIndex, labels: Mapping[int, str], parent: DatasetIndex
) -> list[Sample]:
    """Return `frames` with paths from the parent's root. Unlabelled ones get any known class."""
    frame_root = frames.root.resolve()
    parent_root = parent.root.resolve()
    return [
        Sample(
            make_relative(frame_root / path, parent_root).replace(os.sep, "/"),
            labels.get(frame_index, parent.classes[0]),
            format_adapted_domain(frames.domains[frames.domain[frame_index]]),
        )
        for frame_index, path in enumerate(frames.paths)
    ]
