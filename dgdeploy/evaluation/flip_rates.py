"""The parity check without labels. The flip rate is an upper bound on any accuracy drop."""

import numpy as np

from dgdeploy.array_types import FloatArray, IndexArray
from dgdeploy.data.index import DatasetIndex, group_indices_by
from dgdeploy.evaluation.gate import LARGE_DROP, LARGE_RECALL_DROP, decide_verdict
from dgdeploy.evaluation.logit_error import measure_logit_errors
from dgdeploy.evaluation.results import SiteDomainResult
from dgdeploy.evaluation.statistics import PairedCounts
from dgdeploy.evaluation.subsets import group_table_rows
from dgdeploy.runtime.card import ModelCard
from dgdeploy.runtime.postprocess import decide_classes

_MAX_FLIP_RATE_FACTOR = 10  # multiplies the tolerance
_MIN_DOMAIN_FLIP_COUNT = 5  # as in McNemar's test, fewer changes cannot be significant
_MIN_CLASS_FLIP_COUNT = 10


def compare_flip_rates(
    index: DatasetIndex,
    reference_logits: FloatArray,
    logits: FloatArray,
    card: ModelCard,
    *,
    tolerance: float,
) -> tuple[dict[str, SiteDomainResult], list[str]]:
    """Test how many predictions differ from the reference's, in each domain and predicted class.

    A domain passes if the bound on its flip rate is within `tolerance`. Not every flip loses a
    correct prediction, so a domain fails only at a much higher rate.

    Args:
        index: The images. Their labels, if any, are not read.
        reference_logits: The reference's logits, images by classes.
        logits: The model file's logits, of the same shape.
        card: The file's card, which gives its classes, precision and decision rule.
        tolerance: The maximum accuracy drop in any domain, from 0 to 1.

    Returns:
        A result for each table row, and a message for each failed test.
    """
    reference_predictions = decide_classes(reference_logits, card)
    predictions = decide_classes(logits, card)
    is_flipped = reference_predictions != predictions
    table_rows = group_table_rows(index, held_out=())
    logit_comparisons = measure_logit_errors(reference_logits, logits, table_rows, card.precision)
    max_flip_rate = min(_MAX_FLIP_RATE_FACTOR * tolerance, tolerance + LARGE_DROP)

    domains = {}
    failures = []
    for name, indices in table_rows.items():
        # The worst case: every flip loses a correct prediction.
        counts = PairedCounts.from_losses(is_flipped[indices].astype(int), index.group[indices])
        flip_rate = counts.lost_count / counts.image_count
        flip_rate_bound = counts.compute_drop_bound()
        logit_comparison = logit_comparisons[name]
        reason = logit_comparison.defect
        if not reason and counts.lost_count >= _MIN_DOMAIN_FLIP_COUNT and flip_rate > max_flip_rate:
            reason = f"{flip_rate:.1%} of the predictions changed"
        if reason:
            failures.append(f"In domain {name}, {reason}.")
        domains[name] = SiteDomainResult(
            images=len(indices),
            flip_rate=flip_rate,
            accuracy_drop_bound=flip_rate_bound,
            verdict=decide_verdict(bool(reason), flip_rate_bound, logit_comparison, tolerance),
        )
    failures += _find_class_failures(reference_predictions, predictions, card.classes, tolerance)
    return domains, failures


def _find_class_failures(
    reference_predictions: IndexArray,
    predictions: IndexArray,
    classes: tuple[str, ...],
    tolerance: float,
) -> list[str]:
    """Return a message for each class that the reference predicts and the file mostly does not."""
    max_flip_rate = max(LARGE_RECALL_DROP, tolerance)
    failures = []
    for class_index, indices in group_indices_by(reference_predictions).items():
        flip_count = np.count_nonzero(predictions[indices] != class_index)
        flip_rate = flip_count / len(indices)
        if flip_count >= _MIN_CLASS_FLIP_COUNT and flip_rate > max_flip_rate:
            failures.append(
                f"Of {len(indices):,} images that the reference predicts as "
                f"{classes[class_index]}, {flip_rate:.1%} changed."
            )
    return failures
