"""Classification heads."""

from torch import Tensor, nn

from dgdeploy.training.batch import BatchMetadata


class Head(nn.Module):
    """Maps features to logits. Outside training, every head is an affine map."""

    def forward(self, features: Tensor, batch: BatchMetadata | None = None) -> Tensor:
        """Return the logits. If `batch` is given, a head may augment its own features."""
        raise NotImplementedError

    def fold_to_linear(self) -> tuple[Tensor, Tensor]:
        """Return the float64 weight and bias of the equivalent linear layer."""
        raise NotImplementedError


class LinearHead(Head):
    """One linear layer: the default head."""

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(feature_count, class_count)

    def forward(self, features: Tensor, batch: BatchMetadata | None = None) -> Tensor:
        return self.classifier.forward(features)

    def fold_to_linear(self) -> tuple[Tensor, Tensor]:
        return self.classifier.weight.double(), self.classifier.bias.double()
