"""Per-domain accuracy metrics."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from dgdeploy.array_types import IndexArray
from dgdeploy.data.index import DatasetIndex, group_indices_by


class DomainScore(msgspec.Struct, frozen=True):
    """A model's metrics in one domain, as fractions in [0, 1]."""

    held_out: bool
    images: int
    accuracy: float
    balanced_accuracy: float
    worst_class: str
    worst_recall: float


def compute_recalls(
    correct: NDArray[np.bool_], label: IndexArray
) -> tuple[IndexArray, NDArray[np.float64]]:
    """Return the classes that occur in `label`, and the recall of each."""
    classes, code, counts = np.unique(label, return_inverse=True, return_counts=True)
    return classes, np.bincount(code, weights=correct) / counts


def compute_balanced_accuracy(correct: NDArray[np.bool_], label: IndexArray) -> float:
    """Return the unweighted mean of the per-class recalls."""
    return float(compute_recalls(correct, label)[1].mean())


def score_domains(
    index: DatasetIndex, predicted: IndexArray, held_out: tuple[str, ...]
) -> dict[str, DomainScore]:
    """Return the metrics of each domain of `index`, source domains first."""
    scores = {}
    for code, indices in group_indices_by(index.domain).items():
        correct = index.label[indices] == predicted[indices]
        classes, recall = compute_recalls(correct, index.label[indices])
        scores[index.domains[code]] = DomainScore(
            held_out=index.domains[code] in held_out,
            images=len(indices),
            accuracy=float(correct.mean()),
            balanced_accuracy=float(recall.mean()),
            worst_class=index.classes[classes[recall.argmin()]],
            worst_recall=float(recall.min()),
        )
    return dict(sorted(scores.items(), key=lambda item: item[1].held_out))
