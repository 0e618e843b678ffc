"""The split into training, source validation and held-out images."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dgdeploy.array_types import HashArray, IndexArray
from dgdeploy.config.schema import DataConfig
from dgdeploy.data.copies import find_source_copies
from dgdeploy.data.group_sampling import select_validation_images
from dgdeploy.data.grouping import merge_groups
from dgdeploy.data.index import SUBSETS, DatasetIndex
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_suggestion

ROLES = ("train", "validation", "held out", "excluded", "pseudo-labelled")
TRAIN, VALIDATION, HELD_OUT, EXCLUDED, PSEUDO_LABELLED = range(5)


@dataclass(frozen=True, eq=False)
class Split:
    """A dataset index, and each image's role as an index into `ROLES`."""

    index: DatasetIndex
    role: NDArray[np.int8]
    originals: IndexArray | None = None
    """For each excluded image, the index of its source image. Not stored in a run."""

    @property
    def is_source(self) -> NDArray[np.bool_]:
        """Whether each image is a training or validation image."""
        return np.isin(self.role, (TRAIN, VALIDATION, PSEUDO_LABELLED))

    def list_held_out_domains(self) -> tuple[str, ...]:
        """Return the domains that `data.held_out` names, and those of test images."""
        codes = np.unique(self.index.domain[~self.is_source])
        return tuple(self.index.domains[code] for code in codes)

    @cached_property
    def train(self) -> DatasetIndex:
        """The training images, including pseudo-labelled frames. They also calibrate int8."""
        return self.index.select_images(np.isin(self.role, (TRAIN, PSEUDO_LABELLED)))

    @cached_property
    def validation(self) -> DatasetIndex:
        """The source images used for epoch selection."""
        return self.index.select_images(self.role == VALIDATION)

    @cached_property
    def held_out(self) -> DatasetIndex:
        """The held-out images, excluding copies of source images. They are only scored."""
        return self.index.select_images(self.role == HELD_OUT)

    @cached_property
    def evaluation(self) -> DatasetIndex:
        """The validation and held-out images, used for result tables and parity checks."""
        return self.index.select_images(np.isin(self.role, (VALIDATION, HELD_OUT)))


def split_index(index: DatasetIndex, config: DataConfig) -> Split:
    """Assign each image its role.

    Held-out images are grouped separately, so they do not affect the split of the source images.
    Test images are held out. A held-out copy of a source image is excluded from every score.
    """
    for name in config.held_out:
        if name not in index.domains and name not in (config.roots or {}):
            hint = format_suggestion(name, index.domains)
            if len(index.domains) == 1:
                hint = (
                    "It has only one domain. Specify domains in data.layout or data.domain_column."
                )
            raise DgdeployError(
                f"data.held_out names '{name}', which is not a domain of {config.root}. {hint}"
            )
    held_out_domains = (*config.select_held_out(index.domains), *index.list_test_domains())
    is_held_out = np.isin(index.domain, [index.domains.index(name) for name in held_out_domains])
    if is_held_out.all():
        raise DgdeployError(
            "data.held_out and the test images cover every domain. Leave at least one to train on."
        )

    near_duplicates = config.near_duplicates == "group"
    merged_groups = index.group.copy()
    for mask in (~is_held_out, is_held_out):
        if mask.any():
            subset_index = index if mask.all() else index.select_images(mask)
            merged_groups[mask] = merge_groups(subset_index, near_duplicates)
    is_validation = _select_validation_by_root(
        index.select_images(~is_held_out), merged_groups[~is_held_out], config
    )
    originals = find_source_copies(index, ~is_held_out, near_duplicates)

    role = np.where(originals < 0, HELD_OUT, EXCLUDED).astype(np.int8)
    role[~is_held_out] = np.where(is_validation, VALIDATION, TRAIN)
    if not (role == VALIDATION).any():
        raise DgdeployError(
            "No image is left for validation: a class needs at least two different images, "
            "from different groups. Add images."
        )
    return Split(replace(index, group=merged_groups), role, originals)


def _select_validation_by_root(
    index: DatasetIndex, merged_groups: HashArray, config: DataConfig
) -> NDArray[np.bool_]:
    """Select validation images separately in the roots with a `val` subset and those without."""
    if not config.roots or index.subset is None:
        return select_validation_images(index, merged_groups, config.validation)
    root_names = np.array([config.get_root_name(name) for name in index.domains])[index.domain]
    has_subset = np.isin(root_names, root_names[index.subset == SUBSETS.index("validation")])
    is_validation = np.zeros(len(index), bool)
    for mask in (has_subset, ~has_subset):
        if mask.any():
            is_validation[mask] = select_validation_images(
                index.select_images(mask), merged_groups[mask], config.validation
            )
    # A group that spans both selections trains, unless both selected it.
    return ~np.isin(merged_groups, merged_groups[~is_validation])
