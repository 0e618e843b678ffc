"""Detect a wrong class order or input convention of an imported model from its predictions.

Neither raises an error in the model. An alternative is reported only if it is significantly more
accurate than the given settings, so a weak model is accepted.
"""

import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom

from dgdeploy.array_types import IndexArray
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.loader import EVAL_BATCH_SIZE, iter_image_batches, sample_stratified
from dgdeploy.data.normalization import ComputeLogits, Preprocessing, list_alternatives
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_truncated_list, quote_argument
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.runtime.postprocess import decide_classes

logger = logging.getLogger(__name__)

Predict = Callable[[IndexArray, Preprocessing], IndexArray]
"""Returns the predicted class of the sample's images at the given indices."""

_IMAGES_PER_CLASS = 10
_MIN_SAMPLE_SIZE = 256
_MAX_SAMPLE_SIZE = 8192

_P_VALUE_LARGE_EFFECT = 0.02
_P_VALUE_SMALL_EFFECT = 1e-3
_LARGE_EFFECT_ERROR_RATIO = 0.5
_SMALL_EFFECT_ERROR_RATIO = 0.9
_MIN_CORRECTED_COUNT = math.ceil(-math.log2(_P_VALUE_LARGE_EFFECT))
_MIN_MAPPED_RECALL = 0.25
_MAX_REPORTED_ALTERNATIVES = 4

# A plausible alternative removes this fraction of the error at chance, or reaches this multiple.
_PLAUSIBLE_ERROR_REDUCTION = 0.4
_PLAUSIBLE_CHANCE_MULTIPLE = 5
# A model below both this accuracy and this multiple of chance gets a warning.
_WARNING_ACCURACY = 0.6
_WARNING_CHANCE_MULTIPLE = 2


class _Finding(NamedTuple):
    accuracy: float
    options: str


def sample_check_images(train: DatasetIndex) -> DatasetIndex:
    """Return the stratified sample of the training images `train` that the check runs on."""
    sample_size = max(_IMAGES_PER_CLASS * len(train.classes), _MIN_SAMPLE_SIZE)
    return sample_stratified(train, min(sample_size, _MAX_SAMPLE_SIZE))


def create_predict_function(
    compute_logits: ComputeLogits,
    sample: DatasetIndex,
    preprocess_config: PreprocessConfig,
    output_indices: list[int],
) -> Predict:
    """Return the `predict` argument of `check_import_settings` for an imported model.

    Args:
        compute_logits: The model.
        sample: The images to predict.
        preprocess_config: How the images are decoded and resized.
        output_indices: The model's output index for each class.
    """

    def predict(image_indices: IndexArray, preprocessing: Preprocessing) -> IndexArray:
        predictions = []
        images = sample.select_images(image_indices)
        for batch in iter_image_batches(images, preprocess_config, EVAL_BATCH_SIZE):
            logits = compute_logits(batch, preprocessing)[:, output_indices]
            predictions.append(decide_classes(logits))
        return np.concatenate(predictions)

    return predict


def check_import_settings(
    predict: Predict,
    labels: IndexArray,
    classes: Sequence[str],
    output_indices: list[int],
    preprocessing: Preprocessing,
) -> None:
    """Compare the given settings with the common alternatives, on source training images.

    Args:
        predict: Runs the model with a given input convention.
        labels: The class of each image of the sample.
        classes: The class names.
        output_indices: The model's output index for each class.
        preprocessing: The given input convention.

    Raises:
        DgdeployError: An alternative is significantly more accurate. The message gives its options.
    """
    class_count = len(classes)
    predictions = predict(np.arange(len(labels)), preprocessing)
    accuracy = _compute_balanced_accuracy(predictions, labels)
    chance = 1 / len(np.unique(labels))
    min_accuracy = min(
        chance + _PLAUSIBLE_ERROR_REDUCTION * (1 - chance), _PLAUSIBLE_CHANCE_MULTIPLE * chance
    )
    single_findings: list[_Finding] = []
    combined_findings: list[_Finding] = []

    mapping = find_class_mapping(predictions, labels, class_count)
    if mapping is not None:
        mapped_accuracy = _compute_balanced_accuracy(mapping[predictions], labels)
        options = _describe_mapping(mapping, classes, output_indices)
        single_findings.append(_Finding(mapped_accuracy, options))

    error_indices = np.flatnonzero(predictions != labels)
    correct_indices = np.flatnonzero(predictions == labels)
    has_enough_errors = len(error_indices) >= _MIN_CORRECTED_COUNT
    alternatives = list_alternatives(preprocessing) if has_enough_errors else []
    for alternative in alternatives:
        # The misclassified images come first: they rule out most alternatives.
        candidate = predictions.copy()
        candidate[error_indices] = predict(error_indices, alternative)
        corrected_count = (candidate == labels)[error_indices].sum()
        if corrected_count < _MIN_CORRECTED_COUNT and accuracy >= min_accuracy:
            continue
        if len(correct_indices):
            candidate[correct_indices] = predict(correct_indices, alternative)
        options = _describe_preprocessing(alternative, preprocessing)
        destination = single_findings
        if not _is_significantly_better(candidate, predictions, labels):
            # The class order may be wrong too.
            mapping = find_class_mapping(candidate, labels, class_count)
            if mapping is None:
                continue
            candidate = mapping[candidate]
            destination = combined_findings
            options += f" and {_describe_mapping(mapping, classes, output_indices)}"
        candidate_accuracy = _compute_balanced_accuracy(candidate, labels)
        is_better = _is_significantly_better(candidate, predictions, labels)
        if is_better and candidate_accuracy >= min_accuracy:
            destination.append(_Finding(candidate_accuracy, options))

    findings = single_findings or combined_findings
    if findings:
        best_accuracy = max(finding.accuracy for finding in findings)
        best_options = [
            finding.options for finding in findings if finding.accuracy == best_accuracy
        ]
        suggestion = "; or with ".join(best_options[:_MAX_REPORTED_ALTERNATIVES])
        raise DgdeployError(
            f"The model's balanced accuracy on {len(labels):,} training images is {accuracy:.1%} "
            f"with the current settings, and {best_accuracy:.1%} with {suggestion}. Pass the "
            "settings that it was trained with, or --no-settings-check if the current ones are "
            "correct."
        )
    if accuracy < min(_WARNING_ACCURACY, _WARNING_CHANCE_MULTIPLE * chance):
        logger.warning(
            f"The model's balanced accuracy on the training images is only {accuracy:.0%}. Check "
            "--classes and --channels, and that model.mean and model.std match the model's "
            "training."
        )


def find_class_mapping(
    predictions: IndexArray, labels: IndexArray, class_count: int
) -> IndexArray | None:
    """Return the true class of each predicted class, or None if no permutation is significant.

    Each cycle of the best permutation is tested on the images of its own classes, so two swapped
    outputs are found among any number of classes.
    """
    present_classes, inverse = np.unique([labels, predictions], return_inverse=True)
    label_indices, prediction_indices = inverse.reshape(2, -1)
    confusion = np.zeros((len(present_classes), len(present_classes)))
    np.add.at(confusion, (label_indices, prediction_indices), 1)
    recalls = confusion / confusion.sum(1, keepdims=True).clip(min=1)
    tie_break = 1e-9 * np.eye(len(present_classes))
    true_classes, predicted_classes = linear_sum_assignment(recalls + tie_break, maximize=True)
    best_mapping = np.arange(class_count)
    best_mapping[present_classes[predicted_classes]] = present_classes[true_classes]

    def restrict_mapping(members: list[int]) -> IndexArray:
        mapping = np.arange(class_count)
        mapping[members] = best_mapping[members]
        return mapping

    cycles = _list_cycles(best_mapping)
    significant_members = []
    for cycle in cycles:
        if _is_significant_mapping(restrict_mapping(cycle), predictions, labels):
            significant_members.extend(cycle)
    if significant_members:
        return restrict_mapping(significant_members)
    # Many short cycles with few images each are significant only together.
    if cycles and _is_significant_mapping(best_mapping, predictions, labels):
        return best_mapping
    return None


def _list_cycles(permutation: IndexArray) -> list[list[int]]:
    """Return the cycles of `permutation` that have at least two members."""
    cycles = []
    visited = set()
    for start in range(len(permutation)):
        cycle = []
        member = start
        while member not in visited:
            visited.add(member)
            cycle.append(member)
            member = int(permutation[member])
        if len(cycle) > 1:
            cycles.append(cycle)
    return cycles


def _is_significant_mapping(
    mapping: IndexArray, predictions: IndexArray, labels: IndexArray
) -> bool:
    moved_classes = np.flatnonzero(mapping != np.arange(len(mapping)))
    is_affected = np.isin(labels, moved_classes)
    affected_labels = labels[is_affected]
    original_predictions = predictions[is_affected]
    mapped_predictions = mapping[original_predictions]
    # A model that only confuses A with B improves in one class of the pair, not in both.
    recalls_before = _compute_recalls(original_predictions, affected_labels)
    recalls_after = _compute_recalls(mapped_predictions, affected_labels)
    is_improved = (recalls_after > recalls_before) & (recalls_after >= _MIN_MAPPED_RECALL)
    if is_improved.mean() <= 0.5:
        return False
    # `mapping` was fitted to these images. Bound the probability that any permutation of as many
    # classes fits as well when predictions are independent of labels.
    frequencies = np.bincount(mapping[predictions], minlength=len(mapping)) / len(predictions)
    chance = frequencies[affected_labels].mean()
    correct_count = (mapped_predictions == affected_labels).sum()
    log_p_value = binom.logsf(correct_count - 1, len(affected_labels), chance)
    log_permutation_count = math.log(math.perm(len(mapping), len(moved_classes)) // 2)
    if log_p_value + log_permutation_count > math.log(_P_VALUE_LARGE_EFFECT):
        return False
    return _is_significantly_better(mapped_predictions, original_predictions, affected_labels)


def _is_significantly_better(
    candidate: IndexArray, baseline: IndexArray, labels: IndexArray
) -> bool:
    """Apply McNemar's exact one-sided test. A smaller effect needs a smaller p-value."""
    corrected_count = ((candidate == labels) & (baseline != labels)).sum()
    regressed_count = ((candidate != labels) & (baseline == labels)).sum()
    p_value = binom.sf(corrected_count - 1, corrected_count + regressed_count, 0.5)
    candidate_error = 1 - _compute_balanced_accuracy(candidate, labels)
    baseline_error = 1 - _compute_balanced_accuracy(baseline, labels)
    if candidate_error <= _LARGE_EFFECT_ERROR_RATIO * baseline_error:
        return bool(p_value < _P_VALUE_LARGE_EFFECT)
    has_small_effect = candidate_error <= _SMALL_EFFECT_ERROR_RATIO * baseline_error
    return bool(has_small_effect and p_value < _P_VALUE_SMALL_EFFECT)


def _compute_recalls(predictions: IndexArray, labels: IndexArray) -> np.ndarray:
    """Return the recall of each class that occurs in `labels`."""
    label_counts = np.bincount(labels)
    correct_counts = np.bincount(labels, predictions == labels)
    is_present = label_counts > 0
    recalls: np.ndarray = correct_counts[is_present] / label_counts[is_present]
    return recalls


def _compute_balanced_accuracy(predictions: IndexArray, labels: IndexArray) -> float:
    return float(_compute_recalls(predictions, labels).mean())


def _describe_mapping(
    mapping: IndexArray, classes: Sequence[str], output_indices: list[int]
) -> str:
    assumed_classes = np.argsort(output_indices)
    names = [classes[mapping[assumed]] for assumed in assumed_classes]
    changes = [
        f"output {index} is {names[index]}"
        for index, assumed in enumerate(assumed_classes)
        if mapping[assumed] != assumed
    ]
    if any("," in name for name in names):
        options = " ".join(f"--classes {quote_argument(name)}" for name in names)
    else:
        options = f"--classes {quote_argument(','.join(names))}"
    return f"{options} ({format_truncated_list(changes)})"


def _describe_preprocessing(alternative: Preprocessing, current: Preprocessing) -> str:
    options = []
    if alternative.channels != current.channels:
        options.append(f"--channels {alternative.channels}")
    if (alternative.mean, alternative.std) != (current.mean, current.std):
        for key, values in (("model.mean", alternative.mean), ("model.std", alternative.std)):
            numbers = ",".join(f"{value:.7g}" for value in values)
            options.append(f"--set {quote_argument(f'{key}=[{numbers}]')}")
    return " ".join(options)
