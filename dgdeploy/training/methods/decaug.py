"""DecAug: decomposed features, with augmentation of the context features.

Bai et al., AAAI 2021. One extractor learns the class and another the context. Their gradients are
kept orthogonal, and the context's feature is perturbed towards other contexts.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgdeploy.config.schema import Recipe
from dgdeploy.errors import DgdeployError
from dgdeploy.training.batch import BatchMetadata, ModelDimensions
from dgdeploy.training.methods.base import TrainingMethod, encode_one_hot
from dgdeploy.training.models.heads import Head

EPSILON = 1e-12  # a confident classifier's gradient is zero, and has no direction
_BRANCH_WIDTH = 256


class Branch(nn.Module):
    """A linear extractor with its own classifier."""

    def __init__(self, feature_count: int, output_count: int) -> None:
        super().__init__()
        self.extractor = nn.Linear(feature_count, _BRANCH_WIDTH)
        self.classifier = nn.Linear(_BRANCH_WIDTH, output_count)

    def forward(self, features: Tensor) -> Tensor:
        return self.classifier.forward(self.extractor(features))

    def compute_gradient(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the gradient of each image's cross-entropy by its extracted feature: (p - y) W."""
        return (
            logits.softmax(1) - encode_one_hot(target, logits.shape[1])
        ) @ self.classifier.weight


class DecAug(TrainingMethod, Head):
    """The head that reads a category feature z1 and a context feature z2."""

    def __init__(
        self, recipe: Recipe, backbone: nn.Module, feature_count: int, dimensions: ModelDimensions
    ) -> None:
        super().__init__(recipe, backbone, feature_count, dimensions)
        if dimensions.context_count < 2:
            raise DgdeployError(
                "DecAug needs at least two contexts to tell apart, and the training images have "
                "one. Add a domain, give images a context, or use method.name = 'stylize'."
            )
        self.config = recipe.decaug
        self.category = Branch(feature_count, dimensions.class_count)
        self.context = Branch(feature_count, dimensions.context_count)
        self.classifier = nn.Linear(2 * _BRANCH_WIDTH, dimensions.class_count)

    def prepare_inputs(
        self, batch_size: int, generator: torch.Generator, progress: float
    ) -> dict[str, Tensor]:
        alpha = torch.rand(batch_size, 1, generator=generator, device=generator.device)
        return {"decaug_alpha": alpha}

    def forward(self, features: Tensor, batch: BatchMetadata | None = None) -> Tensor:
        category_features = self.category.extractor(features)
        context_features = self.context.extractor(features)
        if batch:  # z2 + alpha * epsilon * G / |G|
            with torch.no_grad():
                gradient = self.context.compute_gradient(
                    self.context.classifier(context_features), batch.context
                )
            alpha = batch.method_inputs["decaug_alpha"].to(context_features)
            context_features = context_features + alpha * self.config.epsilon * F.normalize(
                gradient, eps=EPSILON
            )
        return self.classifier.forward(torch.cat([category_features, context_features], -1))

    def compute_losses(self, views: Tensor, head: Head, batch: BatchMetadata) -> dict[str, Tensor]:
        def compute_branch_terms(branch: Branch, target: Tensor) -> tuple[Tensor, Tensor]:
            """Return the branch's loss and its unit gradient by the backbone's feature."""
            logits = branch(views[0])
            gradient = branch.compute_gradient(
                logits.detach() if self.config.detach else logits, target
            )
            direction = F.normalize(gradient @ branch.extractor.weight, eps=EPSILON)
            return F.cross_entropy(logits, target), direction

        category, category_direction = compute_branch_terms(self.category, batch.label)
        context, context_direction = compute_branch_terms(self.context, batch.context)
        cosine = (category_direction * context_direction).sum(1)
        return {
            "category": self.config.category * category,
            "context": self.config.context * context,
            "orthogonality": self.config.orthogonality * cosine.square().mean(),
        }

    def fold_to_linear(self) -> tuple[Tensor, Tensor]:
        extractors = (self.category.extractor, self.context.extractor)
        weight = torch.cat([extractor.weight for extractor in extractors]).double()
        bias = torch.cat([extractor.bias for extractor in extractors]).double()
        classifier_weight = self.classifier.weight.double()
        return classifier_weight @ weight, classifier_weight @ bias + self.classifier.bias.double()

    def describe_removed_modules(self) -> list[str]:
        return [
            "removed DecAug's category and context classifiers",
            "folded DecAug's two extractors and its classifier into one linear layer",
        ]
