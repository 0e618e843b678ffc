"""Conversion of logits to class indices, to review decisions and to a `Prediction`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dgdeploy.array_types import FloatArray, IndexArray
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.card import ModelCard
from dgdeploy.runtime.ood import OodDetector


@dataclass(frozen=True, eq=False)
class Prediction:
    """The classification result for one image."""

    label: str
    """The name of the predicted class."""
    confidence: float
    """The calibrated probability of `label`."""
    probabilities: FloatArray
    """The calibrated probability of each class, in the order of `Classifier.classes`."""
    needs_review: bool = False
    """Whether a person should check `label`. Always False for a model without review thresholds."""
    _embedding: FloatArray | None = field(default=None, repr=False)
    _ood_detector: OodDetector | None = field(default=None, repr=False)

    @property
    def unfamiliar(self) -> bool:
        """Whether the image is out of distribution. It is computed on access.

        Raises:
            DgdeployError: The model card has no out-of-distribution statistics.
        """
        detector = self._ood_detector
        if detector is None or self._embedding is None:
            raise DgdeployError(
                "This model file has no statistics for detecting unfamiliar images. "
                "Run `dgdeploy export` again."
            )
        return bool(detector.compute_distances(self._embedding) > detector.threshold)


def decide_classes(logits: FloatArray, card: ModelCard | None = None) -> IndexArray:
    """Return the predicted class index for each image.

    Training, evaluation and the runtime all call this function, so that the parity check tests
    the decision rule that is deployed.

    Args:
        logits: An array of shape (image count, class count).
        card: The card of the model that produced `logits`, or None if it has no card yet. No
            field of the card affects the class. Its thresholds apply in `decide_review`.

    Returns:
        The index of each image's largest logit. In a tie, the lowest index.
    """
    class_indices: IndexArray = logits.argmax(axis=-1)
    return class_indices


def decide_review(logits: FloatArray, review_margins: Sequence[float]) -> NDArray[np.bool_]:
    """Return whether each image needs review.

    Args:
        logits: An array of shape (image count, class count), not divided by the temperature.
        review_margins: `ModelCard.review_margins`.

    Returns:
        True where a class other than the predicted one is within its margin of the largest logit.
        All False if `review_margins` is empty.
    """
    if len(review_margins) == 0:
        return np.zeros(len(logits), bool)
    is_within_margin = compute_logit_gaps(logits) < review_margins
    is_within_margin[np.arange(len(logits)), decide_classes(logits)] = False
    return np.asarray(is_within_margin.any(axis=-1))


def compute_logit_gaps(logits: FloatArray) -> FloatArray:
    """Return each image's largest logit minus each of its logits, in the shape of `logits`."""
    gaps: FloatArray = logits.max(axis=-1, keepdims=True) - logits
    return gaps


def build_prediction(logits: FloatArray, embedding: FloatArray, card: ModelCard) -> Prediction:
    """Convert one image's finite `logits` to a `Prediction`, with the calibration in `card`."""
    class_index = int(decide_classes(logits[None], card)[0])
    # The predicted class has the largest logit, so subtracting it prevents overflow.
    probabilities = np.exp((logits - logits[class_index]) / card.temperature)
    probabilities /= probabilities.sum()
    margins = card.review_margins
    return Prediction(
        label=card.classes[class_index],
        confidence=float(probabilities[class_index]),
        probabilities=probabilities,
        needs_review=bool(margins and decide_review(logits[None], margins)[0]),
        _embedding=embedding,
        _ood_detector=card.ood_detector,
    )
