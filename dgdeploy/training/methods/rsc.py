"""Representation self-challenging (RSC): mask the features that most support the true class.

Huang, Wang, Xing and Huang, ECCV 2020. The cue that is easiest in the source domains is often
absent from a new domain, so the classifier is forced to learn the others too.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dgdeploy.training.models.feature_maps import FeatureMap

_MASKED_POSITION_FRACTION = 1 / 3
_MASKED_CHANNEL_FRACTION = 0.1
_SPATIAL_PROBABILITY = 0.6  # that a selected image has positions masked, instead of channels


class RscMask:
    """One step's mask for this process's images.

    Args:
        head_weight: The head's weight, of shape (class, feature).
        label: Each image's class index.
        probability: The probability that an image is masked.
        uniform: One uniform random number per image.
    """

    def __init__(
        self, head_weight: Tensor, label: Tensor, probability: float, uniform: Tensor
    ) -> None:
        self._class_directions = (head_weight - head_weight.mean(0)).index_select(0, label)
        self._is_spatial = uniform < _SPATIAL_PROBABILITY * probability
        self._is_selected = uniform < probability
        self._position_features: Tensor | None = None

    @contextmanager
    def record_feature_map(
        self, backbone: nn.Module, pooled_map: FeatureMap | None
    ) -> Iterator[None]:
        """Within the block, record `pooled_map`, which is the result of `find_pooled_map`."""
        if pooled_map is None:
            yield
            return

        def record_output(_module: nn.Module, _inputs: object, output: Tensor) -> None:
            vectors = pooled_map.flatten_positions(output[: len(self._class_directions)])
            masked_count = int(_MASKED_POSITION_FRACTION * vectors.shape[2])
            if masked_count:
                self._position_features = vectors

        with backbone.get_submodule(pooled_map.module_name).register_forward_hook(record_output):
            yield

    def apply_mask(self, features: Tensor) -> Tensor:
        """Return the clean view's `features` with the selected images masked.

        If no feature map was recorded, every selected image has channels masked.
        """
        masks_channels = self._is_selected
        if self._position_features is not None:
            masks_channels = masks_channels & ~self._is_spatial
        channel_scores = features.detach() * self._class_directions
        keep_mask = _compute_keep_mask(channel_scores, _MASKED_CHANNEL_FRACTION)
        features = features * (keep_mask | ~masks_channels[:, None])
        if self._position_features is None:
            return features

        position_features = self._position_features.to(features.dtype)
        position_scores = (position_features.detach() * self._class_directions[..., None]).sum(1)
        keep_mask = _compute_keep_mask(position_scores, _MASKED_POSITION_FRACTION)[:, None]
        pooled = (position_features * keep_mask).sum(2) / keep_mask.sum(2)
        return torch.where(self._is_spatial[:, None], pooled, features)


def _compute_keep_mask(scores: Tensor, masked_fraction: float) -> Tensor:
    """Return False for the highest `masked_fraction` of each row. At least one value is True."""
    keep_count = scores.shape[1] - int(masked_fraction * scores.shape[1])
    return scores <= scores.sort(1).values[:, keep_count - 1, None]
