"""The decision rule of the parity check: pass, unproven or fail, for each labelled domain."""

from itertools import compress

import msgspec
import numpy as np
from numpy.typing import NDArray

from dgdeploy.array_types import FloatArray, IndexArray
from dgdeploy.data.index import DatasetIndex
from dgdeploy.evaluation.accuracy import assess_accuracy, find_recall_failures
from dgdeploy.evaluation.logit_error import LogitComparison, measure_logit_errors
from dgdeploy.evaluation.results import (
    DomainResult,
    GateResult,
    GateStatus,
    PredictionFlip,
    get_worst_status,
)
from dgdeploy.evaluation.statistics import PairedCounts, apply_holm_correction
from dgdeploy.evaluation.subsets import (
    group_by_class,
    group_by_domain,
    group_by_stratum,
    group_table_rows,
)
from dgdeploy.runtime.card import ModelCard
from dgdeploy.runtime.postprocess import decide_classes

DEFAULT_MAX_ACCURACY_DROP = 0.01
LARGE_DROP = 0.2
"""Above this accuracy drop in a domain, groups are ignored in the significance test.

By Markov's inequality, a conversion that loses 1% of correct predictions on average loses 20% of
a domain's with a probability of at most 5%, however its images are correlated.
"""
LARGE_RECALL_DROP = 0.5
"""The same for a class. It is higher because each class has only a fraction of the groups."""
_MAX_LISTED_FLIP_COUNT = 16


def compare_logits(
    index: DatasetIndex,
    reference_logits: FloatArray,
    logits: FloatArray,
    card: ModelCard,
    *,
    held_out: tuple[str, ...] = (),
    tolerance: float = DEFAULT_MAX_ACCURACY_DROP,
    min_recall: float = 0,
) -> GateResult:
    """Compare a model file's logits, and the classes decided from them, with the reference's.

    Args:
        index: Labelled images.
        reference_logits: The reference's logits, images by classes.
        logits: The file's logits, of the same shape.
        card: The file's card, which gives its precision and its decision rule.
        held_out: The names of the held-out domains.
        tolerance: The maximum accuracy drop in any domain, from 0 to 1.
        min_recall: The minimum recall of every class, from 0 to 1.

    Returns:
        The result of `compare_predictions`, with a sample of the changed predictions.
    """
    reference_predictions = decide_classes(reference_logits, card)
    predictions = decide_classes(logits, card)
    logit_comparisons = measure_logit_errors(
        reference_logits, logits, group_table_rows(index, held_out), card.precision
    )
    result = compare_predictions(
        index,
        reference_predictions,
        predictions,
        held_out=held_out,
        tolerance=tolerance,
        min_recall=min_recall,
        logit_comparisons=logit_comparisons,
    )
    flips = _sample_flips(index, reference_predictions, predictions)
    return msgspec.structs.replace(result, changes=flips)


def compare_predictions(
    index: DatasetIndex,
    reference_predictions: IndexArray,
    predictions: IndexArray,
    held_out: tuple[str, ...] = (),
    tolerance: float = DEFAULT_MAX_ACCURACY_DROP,
    min_recall: float = 0,
    logit_comparisons: dict[str, LogitComparison] | None = None,
) -> GateResult:
    """Test a model's predictions for an accuracy drop from the reference's.

    Args:
        index: Labelled images.
        reference_predictions: The reference's class for each image, as in `index.classes`.
        predictions: The model's class for each image.
        held_out: The names of the held-out domains.
        tolerance: The maximum accuracy drop in any domain, from 0 to 1.
        min_recall: The minimum recall of every class, from 0 to 1.
        logit_comparisons: The numerical comparison for each row of `group_table_rows`, if any.

    Returns:
        The overall verdict, a result for each table row, and a message for each failed test.
    """
    was_correct = reference_predictions == index.label
    is_correct = predictions == index.label
    is_flipped = reference_predictions != predictions
    table_rows = group_table_rows(index, held_out)
    subset_counts = {
        title: PairedCounts.from_correctness(
            was_correct[indices], is_correct[indices], index.group[indices]
        )
        for title, indices in _list_tested_subsets(index, table_rows).items()
    }
    stratum_counts = _count_large_stratum_drops(index, was_correct, is_correct)
    significant_titles = _find_significant_drops(subset_counts, stratum_counts)
    reasons: dict[str, list[str]] = {}
    for title, counts in (subset_counts | stratum_counts).items():
        has_failed = title in significant_titles and counts.accuracy_drop > tolerance
        reasons[title] = [describe_drop(counts)] if has_failed else []

    domains = {}
    for name, indices in table_rows.items():
        title = f"domain {name}"
        counts = subset_counts[title]
        logit_comparison = logit_comparisons[name] if logit_comparisons else LogitComparison()
        if logit_comparison.defect:
            reasons[title].append(logit_comparison.defect)
        drop_bound = counts.compute_drop_bound()
        verdict = decide_verdict(bool(reasons[title]), drop_bound, logit_comparison, tolerance)
        required_image_count = None
        if verdict == "unproven":
            required_image_count = counts.estimate_required_image_count(tolerance)
        domains[name] = DomainResult(
            held_out=index.domains[index.domain[indices[0]]] in held_out,
            images=len(indices),
            reference_accuracy=float(was_correct[indices].mean()),
            accuracy=float(is_correct[indices].mean()),
            flip_rate=float(is_flipped[indices].mean()),
            lost=counts.lost_count,
            gained=counts.gained_count,
            accuracy_drop=counts.accuracy_drop,
            accuracy_drop_bound=drop_bound,
            logit_error=logit_comparison.max_error,
            verdict=verdict,
            required_image_count=required_image_count,
        )

    failures = [
        f"In {title}, {', and '.join(clauses)}." for title, clauses in reasons.items() if clauses
    ]
    parity = "fail" if failures else get_worst_status(row.verdict for row in domains.values())
    failures += find_recall_failures(index, predictions, min_recall)
    pooled_counts = PairedCounts.from_correctness(was_correct, is_correct, index.group)
    return GateResult(
        verdict="fail" if failures else parity,
        domains=domains,
        failures=failures,
        parity=parity,
        accuracy=assess_accuracy(index, predictions, table_rows),
        pooled_accuracy_drop_bound=pooled_counts.compute_drop_bound(),
    )


def decide_verdict(
    has_failed: bool, drop_bound: float, logit_comparison: LogitComparison, tolerance: float
) -> GateStatus:
    """Return one domain's verdict. A pass needs the bound, or logits that agree to rounding."""
    if has_failed:
        return "fail"
    if drop_bound <= tolerance or logit_comparison.is_within_rounding:
        return "pass"
    return "unproven"


def describe_drop(counts: PairedCounts) -> str:
    """Return the clause that reports the accuracy drop of `counts`."""
    return (
        f"accuracy dropped by {100 * counts.accuracy_drop:.1f} points ({counts.lost_count} correct "
        f"predictions lost, {counts.gained_count} gained, of {counts.image_count} images)"
    )


def _list_tested_subsets(
    index: DatasetIndex, table_rows: dict[str, IndexArray]
) -> dict[str, IndexArray]:
    """Return the table rows, and the subsets that can fail but need no bound, by title."""
    domains = table_rows | group_by_domain(index)
    subsets = {f"domain {name}": indices for name, indices in domains.items()}
    if len(table_rows) > 1:
        subsets["all domains together"] = np.arange(len(index))
    return subsets | group_by_class(index)


def _count_large_stratum_drops(
    index: DatasetIndex, was_correct: NDArray[np.bool_], is_correct: NDArray[np.bool_]
) -> dict[str, PairedCounts]:
    """Find classes that lose over `LARGE_RECALL_DROP` within one domain, in more than one group."""
    stratum_counts = {}
    for title, indices in group_by_stratum(index).items():
        net_loss = was_correct[indices].sum() - is_correct[indices].sum()
        if net_loss <= LARGE_RECALL_DROP * len(indices):
            continue
        counts = PairedCounts.from_correctness(
            was_correct[indices], is_correct[indices], index.group[indices]
        )
        if counts.worse_group_count > 1:
            stratum_counts[title] = counts
    return stratum_counts


def _find_significant_drops(
    subset_counts: dict[str, PairedCounts], stratum_counts: dict[str, PairedCounts]
) -> set[str]:
    """Return the titles whose drop is significant by group or, if it is large, by image."""
    is_significant_by_group = apply_holm_correction(list(subset_counts.values()))
    titles = set(compress(subset_counts, is_significant_by_group))
    all_counts = subset_counts | stratum_counts
    ungrouped_counts = [counts.ignore_groups() for counts in all_counts.values()]
    for title in compress(all_counts, apply_holm_correction(ungrouped_counts)):
        threshold = LARGE_RECALL_DROP if title.startswith("class ") else LARGE_DROP
        if all_counts[title].accuracy_drop > threshold:
            titles.add(title)
    return titles


def _sample_flips(
    index: DatasetIndex, reference_predictions: IndexArray, predictions: IndexArray
) -> list[PredictionFlip]:
    """List changed predictions: lost ones first, then in hash order, which mixes the domains."""
    indices = np.flatnonzero(reference_predictions != predictions)
    was_incorrect = reference_predictions[indices] != index.label[indices]
    indices = indices[np.lexsort((index.file_hash[indices], was_incorrect))]
    return [
        PredictionFlip(
            image=index.paths[image_index],
            label=index.classes[index.label[image_index]],
            reference=index.classes[reference_predictions[image_index]],
            prediction=index.classes[predictions[image_index]],
        )
        for image_index in indices[:_MAX_LISTED_FLIP_COUNT]
    ]
