"""Absolute accuracy tests, independent of any reference: against chance and a minimum recall."""

import math

import numpy as np
from scipy import special

from dgdeploy.array_types import IndexArray
from dgdeploy.data.index import DatasetIndex
from dgdeploy.evaluation.results import (
    AccuracyFinding,
    AccuracyStatus,
    GateStatus,
    get_worst_status,
)
from dgdeploy.evaluation.subsets import group_by_class, group_by_domain, group_by_stratum

MIN_RECALL_IMAGE_COUNT = 10
"""With this many images of a class in one domain, the measured recall must reach `min_recall`."""
_SIGNIFICANCE_LEVEL = 0.01
_STATUS_ORDER = ("chance", "inconclusive", "above_chance")


def assess_accuracy(
    index: DatasetIndex,
    predictions: IndexArray,
    domain_indices: dict[str, IndexArray] | None = None,
) -> AccuracyFinding:
    """Test each domain's accuracy against chance, and return the worst finding.

    Args:
        index: Labelled images.
        predictions: The predicted class of each image, numbered as in `index.classes`.
        domain_indices: The image indices of each domain. By default, the domains of `index`.

    Returns:
        The finding with the worst status and, among those, the lowest accuracy.
    """
    if domain_indices is None:
        domain_indices = group_by_domain(index)
    findings = [
        _assess_domain(name, index, predictions, indices)
        for name, indices in domain_indices.items()
    ]
    return min(
        findings, key=lambda finding: (_STATUS_ORDER.index(finding.status), finding.accuracy)
    )


def cap_at_chance(status: GateStatus, finding: AccuracyFinding | None) -> GateStatus:
    """Return `status`, or "unproven" instead of "pass" if `finding` is at chance."""
    if finding is not None and finding.status == "chance":
        return get_worst_status([status, "unproven"])
    return status


def find_recall_failures(
    index: DatasetIndex, predictions: IndexArray, min_recall: float
) -> list[str]:
    """Check each class's recall against `min_recall`, over all images and in each domain.

    Args:
        index: Labelled images.
        predictions: The predicted class of each image, numbered as in `index.classes`.
        min_recall: The minimum recall, from 0 to 1.

    Returns:
        A message for each recall below `min_recall`. A class with fewer than
        `MIN_RECALL_IMAGE_COUNT` images in a domain counts there only if the gap is significant.
    """
    if min_recall == 0:
        return []
    is_correct = predictions == index.label
    subsets = group_by_class(index)
    for title, indices in group_by_stratum(index).items():
        p_value = special.bdtr(int(is_correct[indices].sum()), len(indices), min_recall)
        if len(indices) >= MIN_RECALL_IMAGE_COUNT or p_value <= _SIGNIFICANCE_LEVEL:
            subsets[title] = indices

    failures = []
    for title, indices in subsets.items():
        recall = is_correct[indices].mean()
        if not recall >= min_recall:  # also true if min_recall is NaN
            failures.append(
                f"In {title}, recall is {recall:.1%}, below the minimum of {min_recall:.1%}."
            )
    return failures


def _assess_domain(
    name: str, index: DatasetIndex, predictions: IndexArray, indices: IndexArray
) -> AccuracyFinding:
    """Run a one-sided z-test against the null hypothesis that labels are independent of outputs."""
    labels = index.label[indices]
    domain_predictions = predictions[indices]
    label_frequencies = np.bincount(labels, minlength=domain_predictions.max() + 1) / len(indices)
    if np.count_nonzero(label_frequencies) > 1:
        match_probabilities = label_frequencies[domain_predictions]
    else:  # with one class in the domain, the baseline is a uniform guess
        match_probabilities = np.full(len(indices), 1 / max(2, len(index.classes)))
    accuracy = float((labels == domain_predictions).mean())
    chance_accuracy = float(match_probabilities.mean())
    variance = float((match_probabilities * (1 - match_probabilities)).mean())
    _, group_sizes = np.unique(index.group[indices], return_counts=True)
    standard_error = math.sqrt(variance * np.square(group_sizes).sum()) / len(indices)

    status: AccuracyStatus = "chance"
    if accuracy - chance_accuracy > special.ndtri(1 - _SIGNIFICANCE_LEVEL) * standard_error:
        status = "above_chance"
    elif accuracy >= (1 + chance_accuracy) / 2:
        status = "inconclusive"
    return AccuracyFinding(
        status=status, domain=name, accuracy=accuracy, chance_accuracy=chance_accuracy
    )
