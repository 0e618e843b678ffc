"""Pseudo-labels for a site's frames, from the better of a foundation model and the parent.

A teacher is a logistic regression on frozen embeddings. Nothing is refined on the frames' own
statistics: centering, label propagation and prior estimation each fail on some skewed site.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from dgdeploy.array_types import FloatArray, HashArray, IndexArray
from dgdeploy.runtime.ood import l2_normalize
from dgdeploy.runtime.postprocess import decide_classes
from dgdeploy.training.distillation.linear_probe import (
    TEACHER_L2_PENALTY,
    LinearMap,
    encode_labels,
    fit_logistic_regression,
)

_SHARPENING_TEMPERATURE = 0.5
_FOLD_COUNT = 5
_MIN_LABEL_COUNT_FOR_COMPARISON = 10
_MIN_DECISIVE_LABEL_COUNT = 2
# A teacher is unable to separate the classes if it trails the parent by more than these.
_MAX_ACCURACY_DEFICIT = 0.02
_MAX_RECALL_DEFICIT = 0.3
_MIN_RECALL_DEFICIT_COUNT = 3
# A model is confident on a frame if it is more so than on this fraction of validation images.
_LOW_CONFIDENCE_QUANTILE = 0.05
_MIN_CONFIDENT_FRACTION = 0.8
_MAX_CONFIDENT_FRACTION_DEFICIT = 0.25  # a small model's overconfidence explains a smaller one
# A site is dominated by one class from this fraction of its frames.
_DOMINANT_FRACTION = 0.6
_MIN_DISSENT_FRACTION = 0.2


class ProbeImages(NamedTuple):
    """The roles of the images that are embedded. Each index array selects embedding rows."""

    label: IndexArray
    """Every image's class. It is meaningless for `unlabelled`."""
    group: HashArray
    class_count: int
    source: IndexArray
    validation: IndexArray
    """Source images that no model has trained on."""
    labelled: IndexArray
    unlabelled: IndexArray


@dataclass(frozen=True)
class TeacherOutputs:
    """A model's predictions for all of `ProbeImages`."""

    logits: FloatArray
    label_accuracy: float | None
    """The accuracy on the labelled frames, none of which it was fitted on. None with too few."""


def fit_teacher(embeddings: FloatArray, images: ProbeImages) -> TeacherOutputs:
    """Fit a classifier on the source images and the labelled frames, and cross-validate it."""
    features = l2_normalize(embeddings)
    logits = _fit_classifier(features, images, images.labelled).compute_outputs(features)
    if len(images.labelled) < _MIN_LABEL_COUNT_FOR_COMPARISON:
        return TeacherOutputs(logits, None)
    folds = np.unique(images.group[images.labelled], return_inverse=True)[1] % _FOLD_COUNT
    correct_count = 0
    for fold in np.unique(folds):
        classifier = _fit_classifier(features, images, images.labelled[folds != fold])
        scored = images.labelled[folds == fold]
        predictions = decide_classes(classifier.compute_outputs(features[scored]))
        correct_count += int((predictions == images.label[scored]).sum())
    return TeacherOutputs(logits, correct_count / len(images.labelled))


def compute_pseudo_labels(teacher: TeacherOutputs, images: ProbeImages) -> FloatArray:
    """Return sharpened class probabilities for the unlabelled frames."""
    probabilities: FloatArray = softmax(
        teacher.logits[images.unlabelled] / _SHARPENING_TEMPERATURE, axis=1
    )
    return probabilities


def find_objection(
    foundation: TeacherOutputs, parent: TeacherOutputs, images: ProbeImages
) -> str | None:
    """Return why the foundation model should not teach, or None if it should.

    Labelled frames decide if they tell the two apart. Otherwise source validation and the models'
    behaviour on the unlabelled frames do.
    """
    if foundation.label_accuracy is not None and parent.label_accuracy is not None:
        lead = round((foundation.label_accuracy - parent.label_accuracy) * len(images.labelled))
        if lead >= _MIN_DECISIVE_LABEL_COUNT:
            return None
        if lead <= -_MIN_DECISIVE_LABEL_COUNT:
            return (
                f"its accuracy on the labelled frames is {foundation.label_accuracy:.0%}, and that "
                f"of the run's own features is {parent.label_accuracy:.0%}"
            )
    return (
        _check_source_accuracy(foundation.logits, parent.logits, images)
        or _check_confidence(foundation.logits, parent.logits, images)
        or _check_dominant_class(foundation.logits, parent.logits, images)
    )


def _fit_classifier(features: FloatArray, images: ProbeImages, labelled: IndexArray) -> LinearMap:
    """The frames in `labelled` weigh as much as all source images together."""
    indices = np.concatenate([images.source, labelled])
    weights = np.ones(len(indices))
    weights[len(images.source) :] = max(1, len(images.source) / max(1, len(labelled)))
    targets = encode_labels(images.label[indices], images.class_count)
    return fit_logistic_regression(features[indices], targets, weights, TEACHER_L2_PENALTY)


def _check_source_accuracy(
    foundation_logits: FloatArray, parent_logits: FloatArray, images: ProbeImages
) -> str | None:
    """Object if the foundation model cannot see the classes, such as a mark of a few pixels."""
    label = images.label[images.validation]
    foundation_correct = decide_classes(foundation_logits[images.validation]) == label
    parent_correct = decide_classes(parent_logits[images.validation]) == label
    deficits = parent_correct.astype(int) - foundation_correct
    if deficits.mean() > _MAX_ACCURACY_DEFICIT:
        return (
            f"its accuracy on source validation is {foundation_correct.mean():.0%}, and the "
            f"run's is {parent_correct.mean():.0%}"
        )
    limits = np.maximum(_MIN_RECALL_DEFICIT_COUNT, _MAX_RECALL_DEFICIT * np.bincount(label))
    if (np.bincount(label, deficits) >= limits).any():
        return "it misses a class that the run recognizes on source validation"
    return None


def _check_confidence(
    foundation_logits: FloatArray, parent_logits: FloatArray, images: ProbeImages
) -> str | None:
    """Object if the shift affects the foundation model and not the parent.

    The fraction of confident predictions estimates accuracy (Garg et al., ICLR 2022).
    """
    if not len(images.unlabelled):
        return None

    def compute_confident_fraction(logits: FloatArray) -> float:
        confidence = softmax(logits, axis=1).max(1)
        threshold = np.quantile(confidence[images.validation], _LOW_CONFIDENCE_QUANTILE)
        return float((confidence[images.unlabelled] >= threshold).mean())

    foundation_fraction = compute_confident_fraction(foundation_logits)
    parent_fraction = compute_confident_fraction(parent_logits)
    deficit = parent_fraction - foundation_fraction
    if parent_fraction >= _MIN_CONFIDENT_FRACTION and deficit > _MAX_CONFIDENT_FRACTION_DEFICIT:
        return (
            f"it is confident on {foundation_fraction:.0%} of the frames, and the run on "
            f"{parent_fraction:.0%}"
        )
    return None


def _check_dominant_class(
    foundation_logits: FloatArray, parent_logits: FloatArray, images: ProbeImages
) -> str | None:
    """Object if most frames are of one class, and the models dispute which of two it is.

    On such a site, one confusion between two similar classes decides the whole accuracy.
    """
    if not len(images.unlabelled):
        return None
    logits = foundation_logits[images.unlabelled]
    predictions = decide_classes(logits)
    dominant_class = np.bincount(predictions).argmax()
    is_dominant = predictions == dominant_class
    if is_dominant.mean() < _DOMINANT_FRACTION:
        return None
    second_class = np.argsort(logits[is_dominant].mean(0))[-2]
    parent_predictions = decide_classes(parent_logits[images.unlabelled])
    dissent_fraction = (parent_predictions[is_dominant] == second_class).mean()
    if dissent_fraction >= _MIN_DISSENT_FRACTION:
        return (
            f"it gives {is_dominant.mean():.0%} of the frames one class, and the run gives "
            f"{dissent_fraction:.0%} of those its second choice"
        )
    return None
