"""Model selection: which epoch's weights a run keeps."""

from collections.abc import Sequence

from dgdeploy.artifacts.run_metadata import EpochMetrics
from dgdeploy.config.schema import Recipe


def select_epoch(recipe: Recipe, epochs: Sequence[EpochMetrics]) -> EpochMetrics:
    """Return the epoch whose weights are kept.

    An adaptation keeps the last, because source validation says nothing about the site.
    """
    return epochs[-1] if recipe.adapt else select_best_epoch(epochs)


def select_best_epoch(epochs: Sequence[EpochMetrics]) -> EpochMetrics:
    """Return the epoch with the best source validation accuracy.

    In a tie the latest is chosen, because it averages the most weights.
    """
    return max(epochs, key=lambda epoch: (epoch.validation, epoch.epoch))
