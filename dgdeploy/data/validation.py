"""Checks that need the decoded images or the split."""

import unicodedata
from collections import defaultdict

import numpy as np

from dgdeploy.array_types import IndexArray
from dgdeploy.config.schema import DataConfig
from dgdeploy.data.bit_depth import check_bit_depth
from dgdeploy.data.class_map import format_class_map_hint
from dgdeploy.data.copies import find_equal_source_indices
from dgdeploy.data.index import SUBSETS, DatasetIndex
from dgdeploy.data.issues import IssueCollector
from dgdeploy.data.split import EXCLUDED, HELD_OUT, TRAIN, VALIDATION, Split
from dgdeploy.formatting import format_count, format_truncated_list

MAX_LOGIT_COUNT = 2_500_000_000  # evaluation images x classes, compared by a parity check
_MIN_LARGE_GROUP_SIZE = 10


def check_index(index: DatasetIndex, issues: IssueCollector) -> None:
    """Warn about inconsistent spellings of names, and about conflicting labels."""
    for name_type, names in (("classes", index.classes), ("domains", index.domains)):
        spellings = defaultdict(list)
        for name in names:
            normalized = (
                unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(".")
            )
            spellings[" ".join(normalized.split())].append(f"'{name}'")
        issues.add_warning(
            f"These count as different {name_type}. If they are the same, use one spelling:",
            (" and ".join(variants) for variants in spellings.values() if len(variants) > 1),
        )
    if index.has_labels:
        _check_label_conflicts(index, issues)


def _check_label_conflicts(index: DatasetIndex, issues: IssueCollector) -> None:
    order = np.lexsort((index.label, index.pixel_hash))
    first_indices, second_indices = order[:-1], order[1:]
    is_identical = index.pixel_hash[first_indices] == index.pixel_hash[second_indices]
    is_conflict = is_identical & (index.label[first_indices] != index.label[second_indices])
    issues.add_warning(
        "Identical images have two classes. Remove the mislabelled one:",
        (
            " and ".join(
                f"{index.paths[sample_index]} ({index.classes[index.label[sample_index]]})"
                for sample_index in pair
            )
            for pair in zip(first_indices[is_conflict], second_indices[is_conflict], strict=True)
        ),
    )


def check_split(split: Split, config: DataConfig, issues: IssueCollector) -> None:
    """Report what would prevent training or bias its scores."""
    _check_classes(split, issues)
    check_bit_depth(split, config, issues)
    _check_held_out(split, issues)
    _check_predefined_split(split, issues)
    source_indices = np.flatnonzero(split.is_source)
    _, first_indices, sizes = np.unique(
        split.index.group[source_indices], return_index=True, return_counts=True
    )
    if sizes.max() > max(_MIN_LARGE_GROUP_SIZE, len(source_indices) / 4):
        issues.add_warning(
            "One group contains over a quarter of the source images, so the split is coarse. Check "
            "the groups, and remove any blank frame that several of them share:",
            [
                f"{split.index.paths[source_indices[first_indices[sizes.argmax()]]]} and "
                f"{sizes.max() - 1:,} more"
            ],
        )


def _check_classes(split: Split, issues: IssueCollector) -> None:
    index = split.index
    names = np.array(split.index.classes, object)
    is_trained, is_validated = (
        np.bincount(index.label[split.role == role], minlength=len(names)) > 0
        for role in (TRAIN, VALIDATION)
    )
    if is_trained.sum() < 2:
        issues.add_error(
            f"The source domains have one class, '{names[is_trained][0]}', and a classifier needs "
            "two. Check that data.layout, or the label column, matches the data."
        )
        return
    held_out_labels = np.unique(index.label[~split.is_source])
    if len(held_out_labels) and not is_trained[held_out_labels].any():
        issues.add_error(
            "No held-out class occurs in training, so the held-out accuracy would be 0%. Held-out "
            f"classes: {format_truncated_list(names[held_out_labels], 20)}. Training classes: "
            f"{format_truncated_list(names[is_trained], 20)}. Check data.layout. "
            + format_class_map_hint(names[held_out_labels], names[is_trained])
        )
    else:
        issues.add_warning(
            "Only held-out domains have these classes, so they are not trained. If one is another "
            'name for a training class, add "NAME" = "CLASS" to [data.class_map]:',
            names[~is_trained],
        )
    issues.add_warning(
        "These classes have too few independent images to validate. Add more:",
        names[is_trained & ~is_validated],
    )
    if len(index.domains) > 1 and len(np.unique(index.stratum)) == len(index.domains):
        issues.add_warning(
            "Each domain has one class, so a model can predict the class from the domain. Check "
            "that domain and class are not swapped in data.layout."
        )
    evaluation_count = int(np.isin(split.role, (VALIDATION, HELD_OUT)).sum())
    if evaluation_count * len(names) > MAX_LOGIT_COUNT:
        issues.add_error(
            f"{evaluation_count:,} evaluation images x {len(names):,} classes exceeds the limit of "
            f"{MAX_LOGIT_COUNT:,}. Lower data.validation, or hold out fewer images."
        )


def _check_held_out(split: Split, issues: IssueCollector) -> None:
    index = split.index
    is_scored = split.role == HELD_OUT

    def list_pairs(indices: IndexArray, source_indices: IndexArray) -> list[str]:
        return [
            f"{index.paths[sample_index]} and {index.paths[source_indices[sample_index]]}"
            for sample_index in indices
        ]

    excluded_indices = np.flatnonzero(split.role == EXCLUDED)
    if split.originals is not None:
        issues.add_warning(
            "These held-out images are copies or near-duplicates of source images. The held-out "
            f"score excludes {format_count(len(excluded_indices), 'image')}:",
            list_pairs(excluded_indices, split.originals),
        )
    if len(excluded_indices) and not is_scored.any():
        issues.add_error(
            "Every held-out image is a copy of a source image, so none can be scored. Hold out "
            "other images, or set data.near_duplicates = 'ignore' to exclude only exact copies."
        )
    source_indices = find_equal_source_indices(index.group, split.is_source)
    issues.add_warning(
        "These held-out images share a group with source images, which may inflate the held-out "
        "score. Remove one of each pair:",
        list_pairs(np.flatnonzero(is_scored & (source_indices >= 0)), source_indices),
    )


def _check_predefined_split(split: Split, issues: IssueCollector) -> None:
    index = split.index
    if index.subset is None:
        return
    is_moved = (index.subset == SUBSETS.index("validation")) & (split.role == TRAIN)
    issues.add_warning(
        "These validation images are used for training, because they share a group with training "
        "images or their class has no training image:",
        (index.paths[sample_index] for sample_index in np.flatnonzero(is_moved)),
    )
