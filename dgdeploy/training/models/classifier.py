"""The model during training: a backbone, a head and the methods' modules."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgdeploy.array_types import FloatArray, ImageArray
from dgdeploy.config.schema import Recipe
from dgdeploy.training.batch import BatchMetadata, ModelDimensions
from dgdeploy.training.device import DeviceContext
from dgdeploy.training.image_cache import to_float_nchw
from dgdeploy.training.methods import METHOD_REGISTRY
from dgdeploy.training.methods.base import encode_one_hot, mean_over_domains
from dgdeploy.training.methods.rsc import RscMask
from dgdeploy.training.models.backbones import (
    create_backbone,
    get_pretrained_config,
    measure_feature_width,
)
from dgdeploy.training.models.channels import set_widths
from dgdeploy.training.models.feature_maps import FeatureMap, find_pooled_map
from dgdeploy.training.models.heads import Head, LinearHead


class TrainingModel(nn.Module):
    """A classifier of NCHW float images from 0 to 1. Its module names are checkpoint keys.

    Args:
        recipe: The backbone and the methods.
        dimensions: The class and context counts.
        pretrained: Whether to load the backbone's pretrained weights.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, recipe: Recipe, dimensions: ModelDimensions, pretrained: bool) -> None:
        super().__init__()
        config = recipe.model
        self._shape = config.shape
        self._label_smoothing = recipe.train.label_smoothing
        self._rsc_probability = recipe.train.rsc_probability if config.pretrained else 0
        self._pooled_map: FeatureMap | None = None
        defaults = get_pretrained_config(config.backbone)
        self.register_buffer("mean", torch.tensor(config.mean or defaults.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(config.std or defaults.std).view(3, 1, 1))
        self.backbone = create_backbone(config.backbone, config.shape, pretrained)
        set_widths(self.backbone, config.widths or {})
        self.feature_count = measure_feature_width(self.backbone, config.backbone, config.shape)
        self.methods = {
            name: METHOD_REGISTRY[name](recipe, self.backbone, self.feature_count, dimensions)
            for name in recipe.method_names
        }
        for name, method in self.methods.items():
            self.add_module(name, method)
        if not any(isinstance(method, Head) for method in self.methods.values()):
            self.linear = LinearHead(self.feature_count, dimensions.class_count)

    @property
    def head(self) -> Head:
        """The linear head, or the method that replaces it."""
        return next(child for child in self.children() if isinstance(child, Head))

    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        """Copy `weight` and `bias` into the linear head."""
        self.linear.classifier.load_state_dict({"weight": weight, "bias": bias})

    def locate_rsc_feature_map(self) -> None:
        """Find the feature map that RSC masks. The probe needs the initial weights loaded."""
        if self._rsc_probability:
            self._pooled_map = find_pooled_map(self.backbone, self._shape)

    def compute_features(self, images: Tensor) -> Tensor:
        """Return the backbone's pooled features."""
        features: Tensor = self.backbone((images - self.mean) / self.std)
        return features.to(self.mean.dtype)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits."""
        return self.head.forward(self.compute_features(images))

    def prepare_inputs(
        self, batch_size: int, generator: torch.Generator, progress: float
    ) -> dict[str, Tensor]:
        """Return one step's `BatchMetadata.method_inputs`, on the device of `generator`."""
        inputs = {}
        if self._rsc_probability:
            inputs["rsc_uniform"] = torch.rand(
                batch_size, generator=generator, device=generator.device
            )
        for method in self.methods.values():
            inputs |= method.prepare_inputs(batch_size, generator, progress)
        return inputs

    def forward_views(self, images: Tensor, batch: BatchMetadata) -> tuple[Tensor, Tensor]:
        """Run the backbone on this process's `images`, and gather all processes' features.

        Returns:
            The features as (view, image, feature), with the clean view first; and the clean
            view's features after the RSC mask, for the class loss.
        """
        rsc_mask = self._create_rsc_mask(batch)
        with ExitStack() as hooks:
            for method in self.methods.values():
                hooks.enter_context(method.register_feature_hooks(self.backbone, batch))
            if rsc_mask:
                hooks.enter_context(rsc_mask.record_feature_map(self.backbone, self._pooled_map))
            local_views = self.compute_features(images).unflatten(0, (-1, len(images)))
        views = batch.distributed.all_gather(local_views.transpose(0, 1)).transpose(0, 1)
        if rsc_mask is None:
            return views, views[0]
        return views, batch.distributed.all_gather(rsc_mask.apply_mask(local_views[0]))

    def compute_losses(
        self, views: Tensor, masked_features: Tensor, batch: BatchMetadata
    ) -> dict[str, Tensor]:
        """Return the weighted losses by name, from the results of `forward_views`."""
        assert batch.class_prior is not None
        logits = self.head(masked_features, batch)
        target = batch.label if batch.soft_labels is None else batch.soft_labels
        class_losses = compute_class_loss(logits, target, batch.class_prior, self._label_smoothing)
        losses = {"class": mean_over_domains(class_losses, batch.domain)}
        for method in self.methods.values():
            losses |= method.compute_losses(views, self.head, batch)
        return losses

    @torch.no_grad()
    def predict_logits(
        self, pixels: ImageArray | Tensor, device_context: DeviceContext
    ) -> FloatArray:
        """Switch to evaluation mode, and return the logits of a uint8 NHWC batch."""
        if self.training:
            self.eval()
        images = to_float_nchw(torch.as_tensor(pixels, device=device_context.device))
        with device_context.inference_context():
            features = self.compute_features(images)
        logits: FloatArray = self.head(features).cpu().numpy()
        return logits

    def _create_rsc_mask(self, batch: BatchMetadata) -> RscMask | None:
        if not self._rsc_probability:
            return None
        head_weight = self.head.fold_to_linear()[0].detach().to(self.mean.dtype)
        label = batch.distributed.select_shard(batch.label)
        uniform = batch.distributed.select_shard(batch.method_inputs["rsc_uniform"])
        return RscMask(head_weight, label, self._rsc_probability, uniform)


def compute_class_loss(logits: Tensor, target: Tensor, prior: Tensor, smoothing: float) -> Tensor:
    """Return each image's cross-entropy, adjusted for the imbalance that remains after sampling.

    With the log prior added in training, the raw logits favor no class (Menon et al., ICLR 2021).
    Labels are smoothed towards the prior, because uniform smoothing would favor a rare class.

    Args:
        logits: The logits, of shape (image, class).
        target: Each image's class index, or its class probabilities.
        prior: Each class's expected fraction of a batch.
        smoothing: The weight of `prior` in the smoothed target.
    """
    offset = torch.where(prior > 0, prior / prior.max(), 1).log()
    probabilities = encode_one_hot(target, len(prior)) if target.ndim == 1 else target
    smoothed_target = (1 - smoothing) * probabilities + smoothing * prior
    return F.cross_entropy(logits + offset, smoothed_target, reduction="none")
