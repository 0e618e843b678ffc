"""The sizes and the per-step tensors that heads and methods receive."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dgdeploy.data.index import DatasetIndex
from dgdeploy.training.distributed import SINGLE_PROCESS, DistributedContext


@dataclass(frozen=True)
class ModelDimensions:
    """The output sizes that the training data determines."""

    class_count: int
    context_count: int

    @classmethod
    def from_index(cls, train_index: DatasetIndex) -> "ModelDimensions":
        """Count all classes of `train_index`, and the contexts that have an image in it."""
        return cls(len(train_index.classes), len(np.unique(train_index.context)))


class DistillationTargets(NamedTuple):
    """A teacher's outputs for a batch."""

    features: Tensor
    logits: Tensor | None = None


@dataclass(frozen=True)
class BatchMetadata:
    """Everything that a step reads apart from the images. It covers all processes' images."""

    label: Tensor
    domain: Tensor
    context: Tensor
    distributed: DistributedContext = SINGLE_PROCESS
    class_prior: Tensor | None = None
    """Each class's expected fraction of a batch. The class loss requires it."""
    soft_labels: Tensor | None = None
    """Class probabilities that replace `label` in the class loss."""
    distillation_targets: Mapping[str, DistillationTargets] = field(default_factory=dict)
    """Each teacher's outputs, by `Distillation.name`."""
    method_inputs: Mapping[str, Tensor] = field(default_factory=dict)
    """The step's random numbers and loss weights, from `TrainingModel.prepare_inputs`."""
