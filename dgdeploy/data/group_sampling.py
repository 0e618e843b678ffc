"""Selection of the source groups that form the validation set."""

import math

import numpy as np
from numpy.typing import NDArray

from dgdeploy.array_types import HashArray, IndexArray
from dgdeploy.data.index import SUBSETS, DatasetIndex, group_indices_by

RELATIVE_TOLERANCE = 0.1  # of the validation image count
_MAX_STANDARD_DEVIATIONS = 4  # in one class or domain, compared with independent images


def select_validation_images(
    index: DatasetIndex, merged_groups: HashArray, fraction: float
) -> NDArray[np.bool_]:
    """Select whole groups that contain `fraction` of the images, or the predefined subset.

    Args:
        index: The source images, with their groups before merging.
        merged_groups: The result of `merge_groups`: the minimum hash of each image's merged group.
        fraction: `data.validation`.

    Returns:
        Whether each image is a validation image.
    """
    selection = _Selection(index, merged_groups, fraction)
    if not selection.apply_predefined_subset():
        for codes in (index.domain, index.label):
            for indices in group_indices_by(codes).values():
                deviation = math.sqrt(len(indices) * fraction * (1 - fraction))
                selection.rebalance_groups(indices, _MAX_STANDARD_DEVIATIONS * deviation)
        # Chance often leaves a small stratum one-sided, and correcting each would inflate the set.
        selection.ensure_both_roles(index.stratum, 2 / fraction)
        selection.ensure_both_roles(index.domain, 2)
        selection.ensure_both_roles(index.label, 2)
        selection.pin_required_groups()
        selection.rebalance_groups(
            np.arange(len(index)), RELATIVE_TOLERANCE * fraction * len(index)
        )
    # Training on a class has priority over validating it.
    for indices in group_indices_by(index.label).values():
        groups = selection.sort_groups_by_size(indices)
        if selection.is_validation[groups].all():
            selection.is_validation[groups[-1]] = False
    return selection.is_validation[selection.group]


class _Selection:
    """The role of each group. Groups are numbered in the order of a uniform pseudorandom value."""

    def __init__(self, index: DatasetIndex, merged_groups: HashArray, fraction: float) -> None:
        hashes, group = np.unique(merged_groups, return_inverse=True)
        _, first_indices = np.unique(index.group, return_index=True)
        hash_counts = np.bincount(group[first_indices])
        # The minimum of n uniform values has the distribution function 1 - (1 - x) ** n.
        values = 1 - (1 - hashes / 2.0**64) ** hash_counts
        order = np.argsort(values, kind="stable")
        self.group = np.argsort(order)[group]
        self.is_validation = values[order] < fraction
        self._sizes = np.bincount(self.group)
        self._is_pinned = np.zeros(len(hashes), bool)
        self._two_sided_sets: list[IndexArray] = []
        self._subset = index.subset
        self._fraction = fraction

    def apply_predefined_subset(self) -> bool:
        """Select the groups that are entirely in `val`. Return False if there is none."""
        if self._subset is None:
            return False
        in_subset = self._subset == SUBSETS.index("validation")
        is_validation = np.bincount(self.group, in_subset) == self._sizes
        if not is_validation.any() or is_validation.all():
            return False
        self.is_validation = is_validation
        return True

    def sort_groups_by_size(self, indices: IndexArray) -> IndexArray:
        """Return the groups of `indices`, smallest first."""
        groups = np.unique(self.group[indices])
        return groups[np.argsort(self._sizes[groups], kind="stable")]

    def ensure_both_roles(self, codes: IndexArray, min_group_count: float) -> None:
        """Give both roles to each value of `codes` that has at least `min_group_count` groups."""
        for indices in group_indices_by(codes).values():
            groups = self.sort_groups_by_size(indices)
            if len(groups) < min_group_count:
                continue
            self._two_sided_sets.append(groups)
            if not self.is_validation[groups].any():
                self.is_validation[groups[0]] = True
            if self.is_validation[groups].all():
                self.is_validation[groups[-1]] = False

    def pin_required_groups(self) -> None:
        """Pin one group of each role in each set, so that rebalancing keeps both roles."""
        for groups in self._two_sided_sets:
            is_validation = self.is_validation[groups]
            for candidates in (groups[is_validation], groups[~is_validation][::-1]):
                if not self._is_pinned[candidates].any():
                    self._is_pinned[candidates[:1]] = True

    def rebalance_groups(self, indices: IndexArray, tolerance: float) -> None:
        """Move groups until the validation count of `indices` is within `tolerance` images.

        Groups nearest to the threshold move first, so adding images changes few roles.
        """
        target = self._fraction * len(indices)
        excess = self.is_validation[self.group[indices]].sum() - target
        if abs(excess) <= tolerance:
            return
        groups, sizes = np.unique(self.group[indices], return_counts=True)
        is_movable = ~self._is_pinned[groups]
        groups, sizes = groups[is_movable], sizes[is_movable]

        is_oversized = sizes > target + tolerance
        for position in np.argsort(is_oversized, kind="stable")[::-1]:
            if excess <= tolerance:
                break
            if self.is_validation[groups[position]]:
                self.is_validation[groups[position]] = False
                excess -= sizes[position]
        # First add groups that fit, then the smallest other group if it reduces the error.
        for group, size in zip(groups, sizes, strict=True):
            if excess >= -tolerance:
                return
            if not self.is_validation[group] and excess + size <= tolerance:
                self.is_validation[group] = True
                excess += size
        candidates = np.flatnonzero(~self.is_validation[groups] & (sizes < -2 * excess))
        if excess < -tolerance and len(candidates):
            self.is_validation[groups[candidates[sizes[candidates].argmin()]]] = True
