"""Feature stylization, with consistency and a domain-aware contrastive loss.

Jeon, Hong, Lee, Lee and Byun, ACM MM 2021. A feature map's low frequencies encode style and
its high frequencies encode shape, so only the low ones are stylized.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgdeploy.config.schema import Recipe, StylizeConfig
from dgdeploy.errors import DgdeployError
from dgdeploy.training.batch import BatchMetadata, ModelDimensions
from dgdeploy.training.distributed import DistributedContext
from dgdeploy.training.methods.base import TrainingMethod, mean_over_domains
from dgdeploy.training.models.backbones import evaluation_mode, is_close, make_probe_images
from dgdeploy.training.models.feature_maps import find_style_map
from dgdeploy.training.models.heads import Head

EPSILON = 1e-5  # a constant channel has a standard deviation of zero
_MASKED_SIMILARITY = -1e9


class FeatureStylization(TrainingMethod):
    """Passes a stylized copy of an early feature map through the remaining layers."""

    def __init__(
        self, recipe: Recipe, backbone: nn.Module, feature_count: int, dimensions: ModelDimensions
    ) -> None:
        super().__init__(recipe, backbone, feature_count, dimensions)
        self.config = recipe.stylize
        self._is_pretrained = recipe.model.pretrained
        style_map = find_style_map(backbone, recipe.model.shape)
        if style_map is None:
            raise DgdeployError(
                f"{recipe.model.backbone} has no feature map to stylize. "
                "Choose another model.backbone, or method.name = 'erm' or 'decaug'."
            )
        self.style_map = style_map
        self._channel_count = self._count_channels(backbone, recipe.model.shape)
        self.duplicates_input = not self._can_grow_batch(backbone, recipe.model.shape)
        self.projector = nn.Sequential(
            nn.Linear(feature_count, 256), nn.ReLU(), nn.Linear(256, 128)
        )

    def prepare_inputs(
        self, batch_size: int, generator: torch.Generator, progress: float
    ) -> dict[str, Tensor]:
        # An untrained network would minimize both losses by giving all images the same features,
        # so their weights increase over the run.
        ramp = 1 if self._is_pretrained else progress
        device = generator.device
        noise = torch.randn(batch_size, 2, self._channel_count, generator=generator, device=device)
        return {"stylize_noise": noise, "stylize_ramp": torch.full((), float(ramp), device=device)}

    def register_feature_hooks(
        self, backbone: nn.Module, batch: BatchMetadata
    ) -> AbstractContextManager[object]:
        noise = batch.distributed.select_shard(batch.method_inputs["stylize_noise"])

        def stylize_map(feature_map: Tensor) -> Tensor:
            return stylize_features(feature_map, noise, self.config, batch.distributed)

        return self._append_view(backbone, stylize_map, self.duplicates_input)

    @contextmanager
    def _append_view(
        self, backbone: nn.Module, transform: Callable[[Tensor], Tensor], duplicates_input: bool
    ) -> Iterator[None]:
        """Within the block, the batch gains a copy whose style map went through `transform`."""
        image_shapes: list[tuple[int, int]] = []

        def prepare_input(_module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            images = inputs[0]
            image_shapes.append((images.shape[2], images.shape[3]))
            return torch.cat([images, images]) if duplicates_input else images

        def append_view(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
            clean, source = output.chunk(2) if duplicates_input else (output, output)
            grid = transform(self.style_map.to_nchw(source, image_shapes[-1]))
            return torch.cat([clean, self.style_map.from_nchw(grid, source)])

        module = backbone.get_submodule(self.style_map.module_name)
        with (
            backbone.register_forward_pre_hook(prepare_input),
            module.register_forward_hook(append_view),
        ):
            yield

    @torch.no_grad()
    def _count_channels(self, backbone: nn.Module, shape: tuple[int, int]) -> int:
        outputs: list[Tensor] = []
        module = backbone.get_submodule(self.style_map.module_name)
        with (
            evaluation_mode(backbone),
            module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)),
        ):
            backbone(make_probe_images(backbone, shape))
        return self.style_map.to_nchw(outputs[0], shape).shape[1]

    @torch.no_grad()
    def _can_grow_batch(self, backbone: nn.Module, shape: tuple[int, int]) -> bool:
        """Whether the two views can share the layers before the style map.

        They cannot if later layers reuse the input's batch size or an earlier tensor.
        """
        images = make_probe_images(backbone, shape)
        with evaluation_mode(backbone):
            expected = backbone(images).repeat(2, 1)
            try:
                with self._append_view(backbone, torch.clone, duplicates_input=False):
                    return is_close(backbone(images), expected, tolerance=1e-3)
            except (AssertionError, RuntimeError, ValueError):
                return False

    def compute_losses(self, views: Tensor, head: Head, batch: BatchMetadata) -> dict[str, Tensor]:
        clean, stylized = head(views)
        consistency = compute_consistency_loss(
            clean, stylized, batch.domain, self.config.temperature
        )
        projected = self.projector(views.flatten(0, 1))
        label, domain = batch.label.repeat(2), batch.domain.repeat(2)
        contrastive = compute_contrastive_loss(projected, label, domain, self.config.tau)
        ramp = batch.method_inputs["stylize_ramp"]
        return {
            "consistency": ramp * self.config.consistency * consistency,
            "contrastive": ramp * self.config.contrastive * contrastive,
        }

    def describe_removed_modules(self) -> list[str]:
        return [
            f"removed the stylization after {self.style_map.module_name}",
            "removed the contrastive projector",
        ]


def stylize_features(
    feature_map: Tensor, noise: Tensor, config: StylizeConfig, distributed: DistributedContext
) -> Tensor:
    """Return high + sigma_new * (low - mu) / sigma + mu_new. `noise` is (image, 2, channel)."""
    height, width = feature_map.shape[2:]
    pooled = F.avg_pool2d(feature_map, 2, ceil_mode=True)
    pooled = pooled.to(torch.promote_types(feature_map.dtype, torch.float32))

    # `low` repeats each pooled cell four times, or fewer at an odd edge. So its moments, and the
    # change to it, are computed on the pooled map at a quarter of the cost.
    area = F.avg_pool2d(pooled.new_ones(1, height, width), 2, ceil_mode=True, divisor_override=1)
    cell_weights = area / (height * width)
    means = (pooled * cell_weights).sum((2, 3))
    variances = ((pooled - means[..., None, None]).square() * cell_weights).sum((2, 3))
    means, variances = distributed.all_gather(means), distributed.all_gather(variances)

    # The paper has one mu and sigma for each channel. With one for each image, as in its authors'
    # code, channels keep their own means and the new style lies around the old one.
    reduced_dim = 0 if config.statistics == "channel" else 1
    mu = means.mean(reduced_dim, keepdim=True)
    sigma = ((variances + (means - mu).square()).mean(reduced_dim, keepdim=True) + EPSILON).sqrt()

    def sample_statistic(statistic: Tensor, normal: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(statistic.detach(), correction=0)
        return mean + config.scale * deviation * normal

    mu_new, sigma_new = (
        sample_statistic(mu, noise[:, 0]),
        sample_statistic(sigma, noise[:, 1]).abs(),
    )
    mu, sigma = (
        distributed.select_shard(mu.expand_as(means)),
        distributed.select_shard(sigma.expand_as(means)),
    )
    gain = sigma_new / sigma
    change = (gain - 1)[..., None, None] * pooled + (mu_new - gain * mu)[..., None, None]
    return (
        feature_map
        + F.interpolate(change.to(feature_map.dtype), scale_factor=2)[..., :height, :width]
    )


def compute_consistency_loss(
    clean: Tensor, stylized: Tensor, domain: Tensor, temperature: float
) -> Tensor:
    """Return the cross-entropy from the sharpened clean prediction to the stylized one."""
    target = (clean.detach() / temperature).softmax(1)
    return mean_over_domains(F.cross_entropy(stylized, target, reduction="none"), domain)


def compute_contrastive_loss(features: Tensor, label: Tensor, domain: Tensor, tau: float) -> Tensor:
    """-mean over p in P(i) of log(exp(f_i.f_p / tau) / sum over a in P(i) or D(i) of the same).

    P(i) is the other samples of i's class, and D(i) the other samples of its domain. Negatives
    from other domains are excluded, so that the loss does not separate domains.
    """
    features = F.normalize(features, dim=1)
    similarity = features @ features.T / tau
    is_other = ~torch.eye(len(label), dtype=torch.bool, device=label.device)
    is_positive = (label[:, None] == label) & is_other
    is_compared = is_positive | ((domain[:, None] == domain) & is_other)
    denominator = similarity.masked_fill(~is_compared, _MASKED_SIMILARITY).logsumexp(
        1, keepdim=True
    )
    positive_counts = is_positive.sum(1)
    losses = ((denominator - similarity) * is_positive).sum(1) / positive_counts.clamp_min(1)
    return losses.sum() / (positive_counts > 0).sum().clamp_min(1)
