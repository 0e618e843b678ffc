"""The first stage of an fp32 file's parity check: a sample that bounds the accuracy drop.

The sample can only pass a file, and only if no prediction changes. With a drop of the tolerance,
that has a probability below `ALPHA`. The second stage adds no false pass: on all images, an fp32
file passes only if every logit agrees to rounding.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dgdeploy.array_types import FloatArray, HashArray, IndexArray
from dgdeploy.data.index import DatasetIndex, group_indices_by
from dgdeploy.evaluation.gate import compare_logits
from dgdeploy.evaluation.results import GateResult
from dgdeploy.evaluation.statistics import PairedCounts
from dgdeploy.evaluation.subsets import group_table_rows
from dgdeploy.runtime.card import ModelCard

_MIN_STRATUM_IMAGE_COUNT = 10  # of each class in each domain, so that a rare one is also run


class ParitySample(NamedTuple):
    """A subset of the evaluation images."""

    indices: IndexArray
    """The images' indices, in ascending order."""
    drop_bounds: dict[str, float]
    """For each table row, the 95% upper bound on its drop if no sampled prediction changes."""


def select_sample(index: DatasetIndex, held_out: tuple[str, ...], tolerance: float) -> ParitySample:
    """Select enough images of each table row to bound its drop by `tolerance`, or else all.

    The lowest content hashes are a uniform sample, which is the same on every machine. Images that
    are added to cover a stratum are not uniform, so they do not count towards a bound.
    """
    is_selected = np.zeros(len(index), bool)
    drop_bounds = {}
    for name, indices in group_table_rows(index, held_out).items():
        indices = _sort_by_hash(index, indices)
        indices = indices[: _count_required_images(index.group[indices], tolerance)]
        is_selected[indices] = True
        drop_bounds[name] = _compute_unchanged_bound(index.group[indices])
    for indices in group_indices_by(index.stratum).values():
        is_selected[_sort_by_hash(index, indices)[:_MIN_STRATUM_IMAGE_COUNT]] = True
    return ParitySample(np.flatnonzero(is_selected), drop_bounds)


def compare_sample(
    index: DatasetIndex,
    reference_logits: FloatArray,
    sample: ParitySample,
    sample_logits: FloatArray,
    card: ModelCard,
    *,
    held_out: tuple[str, ...],
    tolerance: float,
) -> GateResult | None:
    """Compare an fp32 file with the reference on `sample`.

    Args:
        index: All evaluation images.
        reference_logits: The reference's logits for `index`.
        sample: The result of `select_sample` for the same `index`, `held_out` and `tolerance`.
        sample_logits: The file's logits for `sample.indices`.
        card: The file's card.
        held_out: The names of the held-out domains.
        tolerance: The maximum accuracy drop in any domain, from 0 to 1.

    Returns:
        A pass, whose accuracies are the reference's on all images. None if a prediction changed
        or a logit differs by more than rounding: the file must then run on all images.
    """
    logits = np.array(reference_logits, np.float32)
    logits[sample.indices] = sample_logits
    result = compare_logits(
        index, reference_logits, logits, card, held_out=held_out, tolerance=tolerance
    )
    if result.verdict != "pass" or result.changes:
        return None

    # The images that did not run must not count towards a bound.
    domains = dict(result.domains)
    for name, indices in group_table_rows(index, held_out).items():
        sampled_count = int(np.isin(indices, sample.indices).sum())
        if sampled_count < len(indices):
            domains[name] = replace(
                domains[name],
                sampled_images=sampled_count,
                accuracy_drop_bound=sample.drop_bounds[name],
            )
    # The drop over all images is a weighted mean of the rows' drops.
    pooled_bound = max(row.accuracy_drop_bound for row in domains.values())
    return replace(result, domains=domains, pooled_accuracy_drop_bound=pooled_bound)


def _sort_by_hash(index: DatasetIndex, indices: IndexArray) -> IndexArray:
    return indices[np.argsort(index.file_hash[indices], kind="stable")]


def _count_required_images(groups: HashArray, tolerance: float) -> int:
    """Bisect for a prefix of `groups` whose bound is within `tolerance`. By default, take all."""

    def is_sufficient(image_count: int) -> bool:
        return _compute_unchanged_bound(groups[:image_count]) <= tolerance

    return 1 + bisect_left(range(1, len(groups)), True, key=is_sufficient)


def _compute_unchanged_bound(groups: HashArray) -> float:
    """Return the bound on the drop for images of `groups` on which no prediction changes."""
    return PairedCounts.from_losses(np.zeros(len(groups)), groups).compute_drop_bound()
