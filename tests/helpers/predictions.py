"""Synthetic predictions, logits and cards, for tests of the parity check's rules."""

import numpy as np

from dgdeploy.runtime.card import ModelCard, Provenance
from dgdeploy.runtime.pixels import PreprocessConfig

CLASS_COUNT = 4


def corrupt_labels(labels, selection):
    """Return `labels` with the next class at `selection`, which is a mask or a slice."""
    predictions = labels.copy()
    predictions[selection] = (labels[selection] + 1) % CLASS_COUNT
    return predictions


def make_logits(predictions, margin=5.0):
    """Return logits that select `predictions`, and differ slightly from image to image."""
    jitter = np.linspace(0, 0.001, len(predictions))[:, None]
    return (margin * np.eye(CLASS_COUNT)[predictions] + jitter).astype(np.float32)


def make_card(precision):
    provenance = Provenance(
        run="run",
        checkpoint_sha256="0" * 64,
        backbone="none",
        method="erm",
        domains=(),
        held_out=(),
        dgdeploy="0",
    )
    return ModelCard(
        classes=tuple(f"c{class_index}" for class_index in range(CLASS_COUNT)),
        pixels=PreprocessConfig(height=8, width=8),
        precision=precision,
        provenance=provenance,
    )
