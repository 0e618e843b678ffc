"""Review thresholds with a finite-sample guarantee on recall and on the unreviewed error rate.

Every threshold is a difference of raw logits, so the temperature, which is fitted on the same
images, has no effect on the guarantee. Each test uses one image of each group.
"""

import math
from collections.abc import Mapping

import numpy as np
from scipy import special

from dgdeploy.array_types import FloatArray, IndexArray
from dgdeploy.data.index import DatasetIndex
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.statistics import ALPHA
from dgdeploy.formatting import format_percent
from dgdeploy.runtime.postprocess import compute_logit_gaps, decide_classes, decide_review

MIN_GROUP_COUNT = 20
"""The minimum number of independent images for a temperature, with or without targets."""
_ROUNDING_SLACK = 0.001  # keeps the image that defines a margin within it on every backend
_START_COUNT = 10  # the number of candidates that get an initial fraction of the significance level
_START_INTERVAL = 11
_CANDIDATE_COUNT = (_START_COUNT - 1) * _START_INTERVAL + 1  # the last candidate is a start
_MARGIN_GRID = (0.0, *(2 ** (step / 4) for step in range(-12, 29)), float(np.finfo("f4").max))


def check_label_counts(
    index: DatasetIndex, recall: Mapping[str, float], max_error: float | None
) -> None:
    """Raise `DgdeployError` with the required counts if even a perfect model has too few labels.

    The arguments are those of `fit_review_margins`.
    """
    alpha = _split_alpha(recall, max_error)
    all_indices = np.arange(len(index))
    requirements = []
    for name, target in recall.items():
        class_indices = np.flatnonzero(index.label == index.classes.index(name))
        option = f"--recall {name}={format_percent(target)}"
        requirements.append(
            (option, f"images of {name}", _compute_min_count(target, alpha), class_indices)
        )
    if max_error is not None:
        min_count = _compute_min_count(1 - max_error, _compute_start_alpha(alpha, len(recall)))
        option = f"--max-error {format_percent(max_error)}"
        requirements.append((option, "images", min_count, all_indices))
    requirements.append(("The temperature", "images", MIN_GROUP_COUNT, all_indices))

    messages = []
    for subject, noun, min_count, indices in requirements:
        group_count = len(np.unique(index.group[indices]))
        if group_count >= min_count:
            continue
        available = f"{group_count:,}"
        if group_count < len(indices):
            available += f" ({len(indices):,} files, but a group of related frames counts once)"
        messages.append(
            f"{subject} needs at least {min_count:,} independent labelled {noun}, and --data has "
            f"{available}: label {min_count - group_count:,} more."
        )
    if messages:
        raise DgdeployError(f"Too few labels, so nothing was stored. {' '.join(messages)}")


def fit_review_margins(
    index: DatasetIndex, logits: FloatArray, recall: Mapping[str, float], max_error: float | None
) -> tuple[float, ...]:
    """Return margins that meet all targets together with a probability of at least 1 - `ALPHA`.

    Args:
        index: Labelled images, whose groups are a random sample of the site.
        logits: The model's logits, images by classes.
        recall: The minimum fraction of a class's images that get its label or need review.
        max_error: The maximum error rate among images that need no review, or None.

    Returns:
        The value of `Calibration.review_margins`. It is empty without targets.

    Raises:
        DgdeployError: There are too few labels, or no margin is shown to meet `max_error`.
    """
    check_label_counts(index, recall, max_error)
    if not recall and max_error is None:
        return ()
    alpha = _split_alpha(recall, max_error)
    margins = np.zeros(len(index.classes))
    for name, target in recall.items():
        class_index = index.classes.index(name)
        margins[class_index] = _fit_recall_margin(index, logits, class_index, target, alpha)
    if max_error is not None:
        # The recall margins change which images are accepted, and depend on the same labels. On a
        # fixed grid, the error test can hold for every value that they might have taken.
        margins = np.take(_MARGIN_GRID, np.searchsorted(_MARGIN_GRID, margins))
        start_alpha = _compute_start_alpha(alpha, len(recall))
        error_margin = _fit_error_margin(index, logits, margins.tolist(), max_error, start_alpha)
        margins = np.maximum(margins, error_margin)
    return tuple(margins.tolist())


def _split_alpha(recall: Mapping[str, float], max_error: float | None) -> float:
    """Return each target's probability of failure, by the union bound."""
    return ALPHA / max(1, len(recall) + (max_error is not None))


def _compute_start_alpha(alpha: float, recall_count: int) -> float:
    """Return the level of one start of the error test, for one combination of recall margins."""
    start_alpha = alpha / _START_COUNT * math.pow(len(_MARGIN_GRID), -recall_count)
    if start_alpha == 0:
        raise DgdeployError(f"--max-error cannot be combined with {recall_count} recall targets.")
    return start_alpha


def _compute_min_count(success_rate: float, alpha: float) -> int:
    """Return the sample size at which no failure proves `success_rate` at the level `alpha`."""
    return math.ceil(math.log(alpha) / math.log(success_rate))


def _sample_groups(index: DatasetIndex, indices: IndexArray) -> IndexArray:
    """Return one of `indices` for each group: the lowest content hash, which is a random choice."""
    hash_order = indices[np.argsort(index.file_hash[indices], kind="stable")]
    _, first_positions = np.unique(index.group[hash_order], return_index=True)
    return hash_order[first_positions]


def _fit_recall_margin(
    index: DatasetIndex, logits: FloatArray, class_index: int, target: float, alpha: float
) -> float:
    """Return the order statistic that is a one-sided tolerance limit (Wilks, 1941)."""
    gaps = compute_logit_gaps(logits)[:, class_index].astype(float)
    required_margins = np.where(decide_classes(logits) == class_index, 0, gaps + _ROUNDING_SLACK)
    class_indices = np.flatnonzero(index.label == class_index)
    sample = _sample_groups(index, class_indices)
    p_values = special.bdtr(np.arange(len(sample)), len(sample), 1 - target)
    miss_count = max(0, int(np.count_nonzero(p_values <= alpha)) - 1)
    # Large groups may be harder than small ones, so all frames must not miss at a higher rate.
    frame_miss_count = miss_count * len(class_indices) // len(sample)
    group_margin = np.sort(required_margins[sample])[-1 - miss_count]
    frame_margin = np.sort(required_margins[class_indices])[-1 - frame_miss_count]
    return float(max(group_margin, frame_margin))


def _fit_error_margin(
    index: DatasetIndex,
    logits: FloatArray,
    recall_margins: list[float],
    max_error: float,
    start_alpha: float,
) -> float:
    """Return the smallest margin for all classes that an exact binomial test shows to be enough.

    Candidates accept more and more images. The error rate need not increase with them, so this is
    the fallback procedure (Wiens, 2003): a test that passes adds its level to the next one.
    """
    is_error = decide_classes(logits) != index.label
    runner_up_gaps = np.partition(compute_logit_gaps(logits), 1, axis=1)[:, 1].astype(float)
    is_eligible = ~decide_review(logits, recall_margins)
    sample = _sample_groups(index, np.arange(len(index)))
    sample = sample[is_eligible[sample]]
    min_count = _compute_min_count(1 - max_error, start_alpha)
    if len(sample) < min_count:
        raise DgdeployError(
            f"Too few labels, so nothing was stored. --max-error {format_percent(max_error)} needs "
            f"at least {min_count:,} independent labelled images that --recall does not send to "
            f"review, and --data has {len(sample):,}. Label more, or lower a target."
        )
    # The margin at position n accepts the n images with the largest gaps.
    margins = np.append(np.sort(runner_up_gaps[sample])[::-1] + _ROUNDING_SLACK, 0)
    positions = np.linspace(min_count, len(sample), _CANDIDATE_COUNT).round().astype(int)

    proven_margins = []
    measurements = []
    alpha = 0.0
    for candidate_index, margin in enumerate(margins[positions].tolist()):
        if candidate_index % _START_INTERVAL == 0:
            alpha += start_alpha
        is_accepted = is_eligible & (runner_up_gaps >= margin)
        sample_errors = is_error[sample[is_accepted[sample]]]
        if not len(sample_errors):
            alpha = 0.0
            continue
        # Large groups may be harder than small ones, so the rate over all frames also counts.
        error_rate = max(sample_errors.mean(), is_error[is_accepted].mean())
        measurements.append((float(error_rate), len(sample_errors)))
        p_value = special.bdtr(int(sample_errors.sum()), len(sample_errors), max_error)
        if alpha > 0 and p_value <= alpha and error_rate <= max_error:
            proven_margins.append(margin)
        else:
            alpha = 0.0
    if not proven_margins:
        raise DgdeployError(_describe_unproven_error(*min(measurements), max_error, start_alpha))
    return float(min(proven_margins))


def _describe_unproven_error(
    error_rate: float, accepted_count: int, max_error: float, alpha: float
) -> str:
    message = (
        f"No threshold is shown to meet --max-error {format_percent(max_error)}, so nothing was "
        f"stored. The lowest error rate is {error_rate:.1%}, in the {accepted_count:,} most "
        "confident independent images."
    )
    if error_rate >= max_error:
        return f"{message} Raise --max-error, or improve the model with `dgdeploy adapt`."
    # By the Chernoff bound, the p-value of n images is at most exp(-n * divergence).
    divergence = special.rel_entr([error_rate, 1 - error_rate], [max_error, 1 - max_error]).sum()
    factor = max(1.1, -math.log(alpha) / divergence / accepted_count)
    return f"{message} At that rate, about {factor:,.1f} times as many labels are needed."
