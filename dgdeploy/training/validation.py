"""The accuracy of the averaged model during training."""

import math

import numpy as np
from numpy.typing import NDArray

from dgdeploy.config.schema import Recipe
from dgdeploy.data.metrics import compute_balanced_accuracy
from dgdeploy.runtime.postprocess import decide_classes
from dgdeploy.training.device import DeviceContext
from dgdeploy.training.image_cache import ImageCache
from dgdeploy.training.models.classifier import TrainingModel
from dgdeploy.training.sampler import compute_strata
from dgdeploy.training.trainer import Trainer
from dgdeploy.utils.progress import track_progress

VALIDATION_BATCH_SIZE = 32
BN_STATISTICS_BATCH_COUNT = 16
"""The training batches on which BatchNorm statistics are recomputed before each validation."""


def compute_validation_accuracy(trainer: Trainer) -> float:
    """Return the main process's balanced accuracy on the source validation images."""
    accuracy = score_validation_images(
        trainer.train_step.swa_model,
        trainer.images.validation,
        trainer.recipe,
        trainer.device_context,
    )
    return trainer.distributed.broadcast_object(accuracy)


def score_validation_images(
    model: TrainingModel, images: ImageCache, recipe: Recipe, device_context: DeviceContext
) -> float:
    """Return the accuracy of `model` on `images`, balanced over the strata of `recipe`."""
    strata = compute_strata(images.index, recipe.train.balance_contexts)
    return compute_balanced_accuracy(_compute_correct_mask(model, images, device_context), strata)


def compute_oracle_accuracy(trainer: Trainer) -> float | None:
    """Return the accuracy on the held-out images, or None unless `train.oracle` is set."""
    if not trainer.recipe.train.oracle:
        return None
    is_correct = _compute_correct_mask(
        trainer.train_step.swa_model, trainer.images.held_out, trainer.device_context
    )
    return float(is_correct.mean())


def _compute_correct_mask(
    model: TrainingModel, images: ImageCache, device_context: DeviceContext
) -> NDArray[np.bool_]:
    batches = images.iter_batches(VALIDATION_BATCH_SIZE)
    batch_count = math.ceil(len(images.index) / VALIDATION_BATCH_SIZE)
    predictions = [
        decide_classes(model.predict_logits(pixels, device_context))
        for pixels in track_progress(batches, "Validating", batch_count)
    ]
    is_correct: NDArray[np.bool_] = np.concatenate(predictions) == images.index.label
    return is_correct
