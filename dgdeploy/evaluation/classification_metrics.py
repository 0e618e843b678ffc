"""Accuracy with confidence intervals, per-class metrics and calibration. All are fractions."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from scipy import special

from dgdeploy.array_types import HashArray, IndexArray
from dgdeploy.data.index import DatasetIndex, group_indices_by
from dgdeploy.data.metrics import compute_balanced_accuracy
from dgdeploy.runtime.postprocess import Prediction

Rating = Literal["good", "fair", "poor"]
DomainRole = Literal["unseen", "unseen, after adaptation", "source validation", "unchecked"]

MIN_GOOD_ACCURACY = 0.9
MIN_FAIR_ACCURACY = 0.8
_TAIL_PROBABILITY = 0.025
_RELIABILITY_BIN_COUNT = 10


@dataclass(frozen=True, eq=False)
class ScoredImages:
    """Labelled images with a model's predictions. The model's classes lead `index.classes`."""

    index: DatasetIndex
    predicted: IndexArray
    confidence: NDArray[np.float64]
    needs_review: NDArray[np.bool_] | None = None
    """None if the model has no review thresholds."""

    @classmethod
    def from_predictions(
        cls, index: DatasetIndex, predictions: Iterable[Prediction], has_review: bool
    ) -> "ScoredImages":
        """Collect one prediction for each image of `index`, without keeping its probabilities."""
        class_indices = {name: class_index for class_index, name in enumerate(index.classes)}
        predicted = np.empty(len(index), np.int64)
        confidence = np.empty(len(index))
        needs_review = np.empty(len(index), bool)
        for image_index, prediction in enumerate(predictions):
            predicted[image_index] = class_indices[prediction.label]
            confidence[image_index] = prediction.confidence
            needs_review[image_index] = prediction.needs_review
        return cls(index, predicted, confidence, needs_review if has_review else None)

    @property
    def is_correct(self) -> NDArray[np.bool_]:
        """Whether each prediction equals its label."""
        return np.asarray(self.predicted == self.index.label)

    def select_images(self, selection: IndexArray | NDArray[np.bool_]) -> "ScoredImages":
        """Return the images that a boolean mask or an index array selects."""
        return ScoredImages(
            self.index.select_images(selection),
            self.predicted[selection],
            self.confidence[selection],
            None if self.needs_review is None else self.needs_review[selection],
        )


class DomainMetrics(msgspec.Struct, frozen=True, kw_only=True):
    """A model's accuracy on one domain's images."""

    role: DomainRole
    """The role is "unchecked" if the model's training images are not known."""
    images: int
    groups: int
    """The number of independent groups, such as clips, among the images."""
    accuracy: float
    interval: tuple[float, float]
    """The 95% confidence interval of `accuracy`."""
    balanced_accuracy: float
    rating: Rating
    review_rate: float | None
    """The fraction sent to review. None if the model has no review thresholds."""
    accepted_accuracy: float | None
    """The accuracy on the images that are not sent to review. None if that is all or none."""


class ClassMetrics(msgspec.Struct, frozen=True, kw_only=True):
    """The metrics of one class. A metric whose denominator is 0 is None."""

    images: int
    predictions: int
    precision: float | None
    recall: float | None
    f1: float | None


class ReliabilityBin(msgspec.Struct, frozen=True, kw_only=True):
    """The images in one confidence range."""

    images: int
    confidence: float
    """The mean confidence."""
    accuracy: float


class ClassificationMetrics(msgspec.Struct, frozen=True, kw_only=True):
    """The per-class metrics, confusion matrix and calibration of a set of predictions."""

    classes: dict[str, ClassMetrics]
    confusion: dict[str, dict[str, int]]
    """The image count by label and then by prediction. Zero counts are omitted."""
    mean_confidence: float
    ece: float
    """The expected calibration error, over 10 confidence ranges of equal width."""
    reliability: list[ReliabilityBin]

    def list_frequent_errors(self, max_count: int) -> list[tuple[str, str, int]]:
        """Return the label, prediction and image count of the largest off-diagonal cells."""
        errors = [
            (label, prediction, image_count)
            for label, counts in self.confusion.items()
            for prediction, image_count in counts.items()
            if label != prediction
        ]
        return sorted(errors, key=lambda error: -error[2])[:max_count]


def compute_accuracy_interval(
    is_correct: NDArray[np.bool_], groups: HashArray
) -> tuple[float, float]:
    """Return the 95% Clopper-Pearson interval of the accuracy.

    As in the parity check, the images of a group count as perfectly correlated, so the sample size
    is Kish's effective sample size.
    """
    _, group_sizes = np.unique(groups, return_counts=True)
    sample_size = len(groups) ** 2 / float(np.square(group_sizes).sum())
    correct_count = sample_size * float(is_correct.mean())
    error_count = sample_size - correct_count
    lower, upper = 0.0, 1.0
    if is_correct.any():
        lower = float(special.betaincinv(correct_count, error_count + 1, _TAIL_PROBABILITY))
    if not is_correct.all():
        upper = float(special.betaincinv(correct_count + 1, error_count, 1 - _TAIL_PROBABILITY))
    return lower, upper


def compute_domain_metrics(scored: ScoredImages, role: DomainRole) -> DomainMetrics:
    """Return the accuracy on all images of `scored`, which must not be empty."""
    is_correct = scored.is_correct
    accuracy = float(is_correct.mean())
    interval = compute_accuracy_interval(is_correct, scored.index.group)
    balanced_accuracy = compute_balanced_accuracy(is_correct, scored.index.label)
    rating: Rating = "fair"
    if min(accuracy, balanced_accuracy) < MIN_FAIR_ACCURACY:
        rating = "poor"
    elif min(interval[0], balanced_accuracy) >= MIN_GOOD_ACCURACY:
        rating = "good"

    review_rate = None
    accepted_accuracy = None
    if scored.needs_review is not None:
        review_rate = float(scored.needs_review.mean())
        if not scored.needs_review.all():
            accepted_accuracy = float(is_correct[~scored.needs_review].mean())
    return DomainMetrics(
        role=role,
        images=len(is_correct),
        groups=len(np.unique(scored.index.group)),
        accuracy=accuracy,
        interval=interval,
        balanced_accuracy=balanced_accuracy,
        rating=rating,
        review_rate=review_rate,
        accepted_accuracy=accepted_accuracy,
    )


def find_worst_domain(domains: dict[str, DomainMetrics]) -> str:
    """Return the domain with the worst rating and, among those, the lowest accuracy."""
    ratings = ("poor", "fair", "good")
    return min(
        domains, key=lambda name: (ratings.index(domains[name].rating), domains[name].accuracy)
    )


def compute_classification_metrics(scored: ScoredImages) -> ClassificationMetrics:
    """Return the metrics of all images of `scored` together. It must not be empty."""
    class_names = scored.index.classes
    labels = scored.index.label
    is_correct = scored.is_correct
    image_counts = np.bincount(labels, minlength=len(class_names)).tolist()
    prediction_counts = np.bincount(scored.predicted, minlength=len(class_names)).tolist()
    correct_counts = np.bincount(labels[is_correct], minlength=len(class_names)).tolist()
    classes = {}
    for name, image_count, prediction_count, correct_count in zip(
        class_names, image_counts, prediction_counts, correct_counts, strict=True
    ):
        classes[name] = ClassMetrics(
            images=image_count,
            predictions=prediction_count,
            precision=correct_count / prediction_count if prediction_count else None,
            recall=correct_count / image_count if image_count else None,
            f1=2 * correct_count / (image_count + prediction_count) if image_count else None,
        )

    confusion: dict[str, dict[str, int]] = {}
    pair_counts = Counter(zip(labels.tolist(), scored.predicted.tolist(), strict=True))
    for (label, prediction), image_count in sorted(pair_counts.items()):
        confusion.setdefault(class_names[label], {})[class_names[prediction]] = image_count

    bin_indices = np.ceil(scored.confidence * _RELIABILITY_BIN_COUNT).astype(int)
    reliability = [
        ReliabilityBin(
            images=len(indices),
            confidence=float(scored.confidence[indices].mean()),
            accuracy=float(is_correct[indices].mean()),
        )
        for indices in group_indices_by(bin_indices).values()
    ]
    total_gap = sum(row.images * abs(row.accuracy - row.confidence) for row in reliability)
    return ClassificationMetrics(
        classes=classes,
        confusion=confusion,
        mean_confidence=float(scored.confidence.mean()),
        ece=total_gap / len(labels),
        reliability=reliability,
    )
