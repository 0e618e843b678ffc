"""Verdicts for source domains whose validation images are too few for a bound of their own.

A bound of 1 point needs at least 361 images, which few source domains have in validation. Such a
domain passes if the bound over all evaluation images holds and the domain's own measured drop is
within the tolerance. Training images refine that measurement. They never enter a bound, because
their margins are larger than those of unseen images.
"""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace
from scipy import special

from dgdeploy.array_types import IndexArray
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.loader import select_calibration_images
from dgdeploy.evaluation.gate import LARGE_DROP, describe_drop
from dgdeploy.evaluation.results import DomainResult, GateResult, TrainingEvidence, get_worst_status
from dgdeploy.evaluation.statistics import ALPHA, PairedCounts, apply_holm_correction
from dgdeploy.evaluation.subsets import group_table_rows

_MAX_IMAGES_PER_DOMAIN = 400
_MAX_TRAINING_IMAGE_COUNT = 1200
_MAX_FLIP_RATE_FACTOR = 5  # multiplies the tolerance


def resolve_source_domains(
    result: GateResult,
    index: DatasetIndex,
    held_out: tuple[str, ...],
    tolerance: float,
    training_index: DatasetIndex | None,
    predict: Callable[[DatasetIndex], tuple[IndexArray, IndexArray] | None],
) -> GateResult:
    """Decide the unproven source domains of `result`, if its pooled bound holds.

    Args:
        result: The comparison on `index`.
        index: The evaluation images.
        held_out: The names of the held-out domains, which always need their own bound.
        tolerance: The maximum accuracy drop, from 0 to 1.
        training_index: The training images, or None if there are none, as in a bundle.
        predict: Returns the reference's and the file's predictions, or None if it cannot.

    Returns:
        `result` with those domains, its verdict and its failures updated.
    """
    unproven_domains = {
        name: np.unique(index.domain[indices])
        for name, indices in group_table_rows(index, held_out).items()
        if result.domains[name].verdict == "unproven" and not result.domains[name].held_out
    }
    pooled_bound_holds = result.pooled_accuracy_drop_bound <= tolerance
    if result.parity == "fail" or not pooled_bound_holds or not unproven_domains:
        return result

    candidates = _exclude_calibration_groups(training_index) if training_index else None
    sample_size = min(_MAX_IMAGES_PER_DOMAIN, _MAX_TRAINING_IMAGE_COUNT // len(unproven_domains))
    domains = dict(result.domains)
    training_counts: dict[str, PairedCounts] = {}
    for name, domain_codes in unproven_domains.items():
        row = domains[name]
        training_flip_count = 0
        if candidates and _needs_training_images(row, tolerance):
            sample = _sample_domains(candidates, domain_codes, sample_size)
            prediction_pair = predict(sample) if sample else None
            if prediction_pair is not None:
                reference_predictions, predictions = prediction_pair
                counts = PairedCounts.from_correctness(
                    reference_predictions == sample.label, predictions == sample.label, sample.group
                )
                training_counts[name] = counts.ignore_groups()
                training_flip_count = int((reference_predictions != predictions).sum())
        if _is_within_tolerance(row, tolerance, training_counts.get(name), training_flip_count):
            domains[name] = replace(row, verdict="pass", pooled=True, required_image_count=None)

    failures = []
    significance = apply_holm_correction(list(training_counts.values()))
    for (name, counts), is_significant in zip(training_counts.items(), significance, strict=True):
        if is_significant and counts.accuracy_drop > max(LARGE_DROP, tolerance):
            domains[name] = replace(domains[name], verdict="fail", required_image_count=None)
            failures.append(f"On training images of domain {name}, {describe_drop(counts)}.")
    failures += result.failures
    parity = get_worst_status(row.verdict for row in domains.values())
    training_evidence = {
        name: TrainingEvidence(images=counts.image_count, accuracy_drop=counts.accuracy_drop)
        for name, counts in training_counts.items()
    }
    return replace(
        result,
        verdict="fail" if failures else parity,
        parity=parity,
        domains=domains,
        failures=failures,
        training_evidence=training_evidence,
    )


def _exclude_calibration_groups(training_index: DatasetIndex) -> DatasetIndex:
    calibration_groups = select_calibration_images(training_index).group
    return training_index.select_images(~np.isin(training_index.group, calibration_groups))


def _sample_domains(
    index: DatasetIndex, domain_codes: IndexArray, sample_size: int
) -> DatasetIndex:
    """Take the lowest content hashes: a uniform sample that is the same on every machine."""
    indices = np.flatnonzero(np.isin(index.domain, domain_codes))
    hash_order = np.argsort(index.file_hash[indices], kind="stable")
    return index.select_images(indices[hash_order[:sample_size]])


def _needs_training_images(row: DomainResult, tolerance: float) -> bool:
    # Below 1 / tolerance images, a drop of `tolerance` is less than one prediction.
    return row.images * tolerance < 1 or not _is_within_tolerance(row, tolerance)


def _is_within_tolerance(
    row: DomainResult,
    tolerance: float,
    training_counts: PairedCounts | None = None,
    training_flip_count: int = 0,
) -> bool:
    """Return whether the measured drop and flip rate, with any training images, allow a pass."""
    net_loss = row.lost - row.gained
    # Training images must not dilute a validation drop that is significantly above `tolerance`.
    if net_loss > 0 and special.bdtrc(net_loss - 1, row.images, tolerance) <= ALPHA:
        return False
    image_count = row.images
    if training_counts:
        image_count += training_counts.image_count
        net_loss += training_counts.lost_count - training_counts.gained_count
    flip_rate = (row.flip_rate * row.images + training_flip_count) / image_count
    return net_loss / image_count <= tolerance and flip_rate <= _MAX_FLIP_RATE_FACTOR * tolerance
