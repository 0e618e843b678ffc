"""The interface between the training loop and a method."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from dgdeploy.config.schema import Recipe
from dgdeploy.training.batch import BatchMetadata, ModelDimensions
from dgdeploy.training.models.heads import Head


class TrainingMethod(nn.Module):
    """What a method adds to ERM. A method that is also a `Head` replaces the linear head.

    Only `prepare_inputs` may draw random numbers or depend on the step.
    """

    def __init__(
        self, recipe: Recipe, backbone: nn.Module, feature_count: int, dimensions: ModelDimensions
    ) -> None:
        super().__init__()

    def prepare_inputs(
        self, batch_size: int, generator: torch.Generator, progress: float
    ) -> dict[str, Tensor]:
        """Return `BatchMetadata.method_inputs` for this method, on the device of `generator`.

        Args:
            batch_size: The number of images over all processes.
            generator: The step's generator, which has the same state in every process.
            progress: The fraction of the run's steps that precede this one.
        """
        return {}

    def register_feature_hooks(
        self, backbone: nn.Module, batch: BatchMetadata
    ) -> AbstractContextManager[object]:
        """Return a context in which `backbone` may append another view to the batch."""
        return nullcontext()

    def compute_losses(self, views: Tensor, head: Head, batch: BatchMetadata) -> dict[str, Tensor]:
        """Return weighted losses by name. `views` is (view, image, feature), clean view first."""
        raise NotImplementedError

    def describe_removed_modules(self) -> list[str]:
        """Return one line for each change that `export` makes to this method's modules."""
        raise NotImplementedError


def encode_one_hot(label: Tensor, class_count: int) -> Tensor:
    """Return `F.one_hot(label, class_count)`, without its data-dependent range check."""
    return (label[:, None] == torch.arange(class_count, device=label.device)).long()


def mean_over_domains(losses: Tensor, domain: Tensor) -> Tensor:
    """Average `losses` within each domain, and then over the domains."""
    weights = 1 / (domain[:, None] == domain).sum(1)
    return (losses * weights).sum() / weights.sum()
