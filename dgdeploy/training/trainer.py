"""Feeds a split's images and labels to the training step. `loop.py` runs the epochs.

All randomness is derived from the seed and the step index. A resumed run therefore needs no stored
generator state, and ends with the same weights as an uninterrupted run.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from dgdeploy.array_types import FloatArray, IndexArray
from dgdeploy.config.schema import Recipe
from dgdeploy.runtime.concurrency import ordered_map
from dgdeploy.training.device import DeviceContext
from dgdeploy.training.distillation.teacher import OnlineTeacher
from dgdeploy.training.distributed import SINGLE_PROCESS, DistributedContext
from dgdeploy.training.image_cache import SplitImages
from dgdeploy.training.models.classifier import TrainingModel
from dgdeploy.training.sampler import (
    SamplingWeights,
    compute_class_prior,
    compute_sampling_weights,
    sample_epoch,
)
from dgdeploy.training.schedule import Schedule
from dgdeploy.training.train_step import TrainStep

_PREFETCH_THREAD_COUNT = 2


class Trainer:
    """Samples and loads a run's batches, and trains on them. See `build_trainer`.

    Args:
        recipe: The training configuration.
        model: The model, with its initial weights. It is trained in place.
        images: The images of the split.
        device_context: The device and the precision.
        distributed: The processes that share each batch.
        teachers: The models of `recipe.teacher` and `recipe.parent`, by the table's name. They run
            on every batch.
        teacher_targets: Each training image's target embedding, instead of `teachers["teacher"]`.
        sampling_weights: Each training image's relative probability of being drawn. By default,
            the result of `compute_sampling_weights`.
        soft_labels: Each training image's class probabilities, for the class loss. The sampler,
            RSC and the methods' losses still use the index's labels.

    Raises:
        DgdeployError: If the model's forward or backward pass fails at `model.size`.
    """

    def __init__(
        self,
        recipe: Recipe,
        model: TrainingModel,
        images: SplitImages,
        device_context: DeviceContext,
        distributed: DistributedContext = SINGLE_PROCESS,
        *,
        teachers: Mapping[str, OnlineTeacher] | None = None,
        teacher_targets: Tensor | None = None,
        sampling_weights: SamplingWeights | None = None,
        soft_labels: FloatArray | None = None,
    ) -> None:
        self.recipe = recipe
        self.images = images
        self.device_context = device_context
        self.distributed = distributed

        index = images.train.index
        if sampling_weights is None:
            sampling_weights = compute_sampling_weights(index, recipe.train.balance_contexts)
        self._sampling_weights = sampling_weights
        prior = compute_class_prior(index, sampling_weights, soft_labels)
        contexts = np.unique(index.context, return_inverse=True)[1]
        self._columns = {
            name: torch.from_numpy(column.astype(np.int64))
            for name, column in (
                ("label", index.label),
                ("domain", index.domain),
                ("context", contexts),
            )
        }
        if soft_labels is not None:
            self._columns["soft_labels"] = torch.from_numpy(soft_labels).float()
        if teacher_targets is not None:
            self._columns["teacher_features"] = teacher_targets

        self.train_step = TrainStep(
            model,
            recipe,
            Schedule(recipe, len(index)),
            device_context,
            distributed,
            torch.from_numpy(prior),
            teachers or {},
        )
        self.train_step.run_preflight()
        self.schedule = self.train_step.schedule

    def step(self, step: int, indices: IndexArray, pixels: Tensor) -> dict[str, Tensor]:
        """Run one optimizer step, and return its losses by name.

        It reseeds the global generators, which `DeviceContext.apply_settings` restores.

        Args:
            step: The index of the step in the run.
            indices: The indices of the whole batch in the training index.
            pixels: This process's shard of the images, as uint8 NHWC.
        """
        device = self.device_context.device
        seed = int(np.random.SeedSequence([self.recipe.train.seed, step]).generate_state(1)[0])
        dropout_seed = seed + self.distributed.rank + 1
        torch.default_generator.manual_seed(dropout_seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(dropout_seed)
        batch = self.load_labels(indices) | {"pixels": pixels}
        batch = {name: self.device_context.upload_tensor(tensor) for name, tensor in batch.items()}
        losses = self.train_step.compute_gradients(step, batch, seed)
        self.train_step.update_weights(step)
        return losses

    def load_labels(self, indices: IndexArray) -> dict[str, Tensor]:
        """Return the labels and precomputed targets of the training images at `indices`."""
        return {name: column[indices] for name, column in self._columns.items()}

    def sample_epoch_indices(self, epoch: int) -> IndexArray:
        """Return the image indices of the zero-based `epoch`, of shape (step, batch size)."""
        return sample_epoch(
            self.images.train.index,
            self._sampling_weights,
            self.schedule.steps_per_epoch,
            self.recipe.train.batch_size,
            np.random.default_rng([self.recipe.train.seed, epoch, 1]),
        )

    def load_batches(self, batches: IndexArray) -> Iterator[tuple[IndexArray, Tensor]]:
        """Yield each batch's indices and this process's images, prefetching them for a GPU."""

        def load_batch(indices: IndexArray) -> tuple[IndexArray, Tensor]:
            return indices, self.images.train[self.distributed.select_shard(indices)]

        def load_pinned_batch(indices: IndexArray) -> tuple[IndexArray, Tensor]:
            with torch.cuda.device(self.device_context.device):  # it is set for each thread
                return indices, load_batch(indices)[1].pin_memory()

        if self.device_context.device.type == "cpu":  # prefetching would take the step's cores
            return map(load_batch, batches)
        return ordered_map(load_pinned_batch, batches, _PREFETCH_THREAD_COUNT)
