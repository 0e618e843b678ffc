"""The parity check of review decisions: whether a converted file keeps its calibrated targets."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dgdeploy.array_types import FloatArray
from dgdeploy.data.index import DatasetIndex
from dgdeploy.evaluation.results import GateStatus, get_worst_status
from dgdeploy.evaluation.statistics import PairedCounts, apply_holm_correction
from dgdeploy.evaluation.subsets import group_table_rows
from dgdeploy.runtime.card import ModelCard
from dgdeploy.runtime.postprocess import decide_classes, decide_review

_MIN_FAILING_LOSS_COUNT = 3  # a smaller net loss across a target is only unproven
_UNLABELLED_TOLERANCE_FACTOR = 10  # as for changed predictions: not every change is an error


class ReviewOutcomes(NamedTuple):
    """The decisions that a model's thresholds give for labelled images."""

    needs_review: NDArray[np.bool_]
    is_recalled: NDArray[np.bool_]
    """Whether each image gets its own label or needs review."""

    @classmethod
    def from_logits(
        cls, index: DatasetIndex, logits: FloatArray, review_margins: tuple[float, ...]
    ) -> "ReviewOutcomes":
        """Apply `review_margins` to the `logits` of the images in `index`."""
        needs_review = decide_review(logits, review_margins)
        return cls(needs_review, needs_review | (decide_classes(logits) == index.label))

    def compute_error_rate(self, is_selected: NDArray[np.bool_]) -> float:
        """Return the error rate among selected images that need no review, or 0 without any."""
        is_accepted = is_selected & ~self.needs_review
        return int((~self.is_recalled[is_accepted]).sum()) / max(1, int(is_accepted.sum()))


class ReviewComparison(NamedTuple):
    """A verdict on review decisions, with the reasons for "fail" and for "unproven"."""

    verdict: GateStatus
    failures: list[str]
    notes: list[str]

    def combine_with(self, other: "ReviewComparison") -> "ReviewComparison":
        """Return the worse verdict, and the messages of both comparisons."""
        verdict = get_worst_status([self.verdict, other.verdict])
        return ReviewComparison(verdict, self.failures + other.failures, self.notes + other.notes)


class _TargetChange(NamedTuple):
    counts: PairedCounts
    loses_target: bool
    """Whether the reference meets the target on these images, and the file does not."""
    message: str


def compare_review_decisions(
    index: DatasetIndex,
    reference_logits: FloatArray,
    logits: FloatArray,
    card: ModelCard,
    tolerance: float,
) -> ReviewComparison:
    """Test whether a file moves images out of review that the calibrated targets need there.

    Args:
        index: Labelled or unlabelled images.
        reference_logits: The reference's logits, images by classes.
        logits: The file's logits, of the same shape.
        card: The file's card. Its thresholds are applied to both.
        tolerance: The maximum drop in any domain, from 0 to 1.

    Returns:
        "pass" if `card` has no thresholds, or no measured drop exceeds `tolerance` or loses a
        target. Otherwise "fail" if that drop is significant, and "unproven" if it is not.
    """
    if not card.review_margins:
        return ReviewComparison("pass", [], [])
    compare = _compare_targets if index.has_labels else _compare_review_rates
    changes = list(compare(index, reference_logits, logits, card))
    max_drop = tolerance if index.has_labels else _UNLABELLED_TOLERANCE_FACTOR * tolerance
    significance = apply_holm_correction([change.counts for change in changes])
    failures = []
    notes = []
    for (counts, loses_target, message), is_significant in zip(changes, significance, strict=True):
        has_failed = is_significant and counts.accuracy_drop > max_drop
        if loses_target:
            is_large = counts.lost_count - counts.gained_count >= _MIN_FAILING_LOSS_COUNT
            has_failed = is_significant or (is_large and counts.accuracy_drop > max_drop)
        if has_failed:
            failures.append(f"{message}.")
        elif loses_target or counts.accuracy_drop > tolerance:
            notes.append(f"{message}, which is too small a change for a fail.")
    if failures:
        return ReviewComparison("fail", failures, notes)
    return ReviewComparison("unproven" if notes else "pass", [], notes)


def _iter_domain_masks(index: DatasetIndex) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    table_rows = group_table_rows(index, held_out=())
    for name, indices in table_rows.items():
        mask = np.zeros(len(index), bool)
        mask[indices] = True
        yield f"domain {name}", mask
    if len(table_rows) > 1:
        yield "all domains together", np.ones(len(index), bool)


def _compare_targets(
    index: DatasetIndex, reference_logits: FloatArray, logits: FloatArray, card: ModelCard
) -> Iterator[_TargetChange]:
    assert card.calibration
    reference = ReviewOutcomes.from_logits(index, reference_logits, card.review_margins)
    outcomes = ReviewOutcomes.from_logits(index, logits, card.review_margins)
    max_error = card.calibration.max_error

    def count_changes(mask: NDArray[np.bool_]) -> PairedCounts:
        return PairedCounts.from_correctness(
            reference.is_recalled[mask], outcomes.is_recalled[mask], index.group[mask]
        )

    for title, is_in_domain in _iter_domain_masks(index):
        for name, target in card.calibration.recall.items():
            mask = is_in_domain & (index.label == card.classes.index(name))
            if not mask.any():
                continue
            reference_recall = reference.is_recalled[mask].mean()
            recall = outcomes.is_recalled[mask].mean()
            yield _TargetChange(
                counts=count_changes(mask),
                loses_target=bool(recall < target <= reference_recall),
                message=f"In {title}, the recall of {name} with review dropped from "
                f"{reference_recall:.1%} to {recall:.1%} of {mask.sum():,} images "
                f"(target {target:.1%})",
            )
        if max_error is not None:
            reference_error_rate = reference.compute_error_rate(is_in_domain)
            error_rate = outcomes.compute_error_rate(is_in_domain)
            counts = count_changes(is_in_domain)
            yield _TargetChange(
                counts=counts,
                loses_target=reference_error_rate <= max_error < error_rate,
                message=f"In {title}, the error rate without review went from "
                f"{reference_error_rate:.1%} to {error_rate:.1%} (maximum {max_error:.1%}), with "
                f"{counts.lost_count:,} new errors in {counts.image_count:,} images",
            )


def _compare_review_rates(
    index: DatasetIndex, reference_logits: FloatArray, logits: FloatArray, card: ModelCard
) -> Iterator[_TargetChange]:
    reference_needs_review = decide_review(reference_logits, card.review_margins)
    needs_review = decide_review(logits, card.review_margins)
    for title, mask in _iter_domain_masks(index):
        yield _TargetChange(
            counts=PairedCounts.from_correctness(
                reference_needs_review[mask], needs_review[mask], index.group[mask]
            ),
            loses_target=False,
            message=f"In {title}, the fraction of images that need review dropped from "
            f"{reference_needs_review[mask].mean():.1%} to {needs_review[mask].mean():.1%}",
        )
