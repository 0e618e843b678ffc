"""The distillation losses of `train`, `adapt` and `shrink`: a teacher's logits and its features.

A teacher that runs during training receives the student's augmented view, at its own size (Beyer
et al., CVPR 2022). `adapt` embeds each image once instead, which costs nothing per step.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgdeploy.config.schema import Recipe
from dgdeploy.training.batch import BatchMetadata, ModelDimensions
from dgdeploy.training.methods.base import TrainingMethod
from dgdeploy.training.models.backbones import create_backbone, get_feature_width
from dgdeploy.training.models.heads import Head

_TEMPERATURE = 2
_MIN_VARIANCE = 1e-12


class Distillation(TrainingMethod):
    """The KL divergence from a teacher's prediction, and a subclass's loss on its features."""

    name: str
    """The recipe's table, and the key in `BatchMetadata.distillation_targets`."""
    kl_weight: float

    def compute_losses(self, views: Tensor, head: Head, batch: BatchMetadata) -> dict[str, Tensor]:
        targets = batch.distillation_targets[self.name]
        losses = self.compute_feature_loss(views, targets.features.to(views.dtype))
        if targets.logits is not None:
            divergence = F.kl_div(
                (head(views[0]) / _TEMPERATURE).log_softmax(1),
                (targets.logits / _TEMPERATURE).softmax(1),
                reduction="batchmean",
            )
            losses[f"{self.name}_kl"] = self.kl_weight * _TEMPERATURE**2 * divergence
        return losses

    def compute_feature_loss(self, views: Tensor, target_features: Tensor) -> dict[str, Tensor]:
        """Return the weighted loss between `views` and `target_features`, by its name."""
        raise NotImplementedError


class FoundationDistillation(Distillation):
    """From another architecture, whose features the student predicts through a projector."""

    name = "teacher"

    def __init__(
        self, recipe: Recipe, backbone: nn.Module, feature_count: int, dimensions: ModelDimensions
    ) -> None:
        super().__init__(recipe, backbone, feature_count, dimensions)
        assert recipe.teacher
        self.config = recipe.teacher
        self.kl_weight = self.config.kl_weight
        with torch.device("meta"):
            teacher = create_backbone(self.config.backbone, (self.config.size,) * 2, False)
        self.projector = nn.Linear(feature_count, get_feature_width(teacher))

    def compute_feature_loss(self, views: Tensor, target_features: Tensor) -> dict[str, Tensor]:
        cosine = F.cosine_similarity(self.projector(views), target_features, dim=-1)
        return {"teacher": self.config.weight * (1 - cosine).mean()}

    def describe_removed_modules(self) -> list[str]:
        return [f"removed the projector to the teacher, {self.config.backbone}"]


class ParentDistillation(Distillation):
    """From the run that initialized the student, and whose feature space it shares."""

    name = "parent"

    def __init__(
        self, recipe: Recipe, backbone: nn.Module, feature_count: int, dimensions: ModelDimensions
    ) -> None:
        super().__init__(recipe, backbone, feature_count, dimensions)
        assert recipe.parent
        self.config = recipe.parent
        self.kl_weight = self.config.kl_weight

    def compute_feature_loss(self, views: Tensor, target_features: Tensor) -> dict[str, Tensor]:
        # The error is relative to the variance, because the mean feature carries no information.
        variance = target_features.var(0).mean().clamp_min(_MIN_VARIANCE)
        relative_error = (views[0] - target_features).square().mean() / variance
        return {"parent_feature_mse": self.config.feature_weight * relative_error}

    def describe_removed_modules(self) -> list[str]:
        return []
