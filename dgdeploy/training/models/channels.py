"""The hidden channels of a backbone's blocks, which can be pruned without changing other blocks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from timm.layers import Mlp
from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_truncated_list

_MAX_FAN_IN = 8192  # of a consumer, whose input covariance matrix must fit in memory


class PrunableGroup(NamedTuple):
    """The layers that share the hidden channels of one block."""

    producers: list[Any]
    """The layers with one output per hidden channel."""
    consumer: Any
    """The convolution or linear layer that maps the hidden channels to the block's output."""
    output_norm: Any = None
    """The BatchNorm after `consumer`, if `consumer` has no bias."""
    squeeze_layer: Any = None
    """The first layer of a squeeze-and-excitation module, which also reads the hidden channels."""

    @property
    def width(self) -> int:
        """The number of hidden channels."""
        return int(self.consumer.weight.shape[1])

    def keep_channels(self, channel_indices: Tensor) -> None:
        """Remove all hidden channels except `channel_indices` from every layer, in place."""
        for layer in self.producers:
            if getattr(layer, "groups", 1) > 1:  # depthwise
                layer.groups = len(channel_indices)
            for name in ("weight", "bias", "running_mean", "running_var"):
                tensor = getattr(layer, name, None)
                if tensor is not None:
                    tensor.data = tensor.data[channel_indices]
        for layer in (self.consumer, self.squeeze_layer):
            if layer is not None:
                layer.weight.data = layer.weight.data[:, channel_indices]


def find_prunable_groups(backbone: nn.Module) -> dict[str, PrunableGroup]:
    """Return the group of each prunable block of `backbone`, by the block's module name."""
    groups = {}
    for name, block in backbone.named_modules():
        group = _create_group(block)
        if group is not None and _is_consumer_supported(group):
            groups[name] = group
    return groups


def set_widths(backbone: nn.Module, widths: Mapping[str, int]) -> None:
    """Prune blocks of `backbone` in place, keeping their first hidden channels.

    Args:
        backbone: The module to modify.
        widths: The number of hidden channels to keep, by block name.

    Raises:
        DgdeployError: A block is not prunable, or has fewer channels than requested.
    """
    groups = find_prunable_groups(backbone)
    for name, width in widths.items():
        if name not in groups:
            raise DgdeployError(
                f"model.widths names '{name}', which is not a prunable block of the backbone. "
                f"Prunable blocks: {format_truncated_list(groups, 20) or 'none'}."
            )
        group = groups[name]
        if width > group.width:
            raise DgdeployError(
                f"model.widths['{name}'] must be at most {group.width}, got {width}."
            )
        group.keep_channels(torch.arange(width))


def _is_consumer_supported(group: PrunableGroup) -> bool:
    """Return whether pruning can refit the weight and bias of the consumer of `group`."""
    consumer = group.consumer
    is_dilated = getattr(consumer, "dilation", (1, 1)) != (1, 1)
    has_offset = isinstance(group.output_norm, nn.BatchNorm2d) or consumer.bias is not None
    return consumer.weight[0].numel() <= _MAX_FAN_IN and has_offset and not is_dilated


def _create_group(block: Any) -> PrunableGroup | None:
    """Return the group of `block`, or None if its type or structure is not supported."""
    block_type = type(block)
    if _has_layer(block, "aa"):  # anti-aliasing
        return None
    if block_type is BasicBlock:
        return PrunableGroup([block.conv1, block.bn1], block.conv2, block.bn2)
    if block_type is Bottleneck and block.conv2.groups == 1:
        return PrunableGroup([block.conv2, block.bn2], block.conv3, block.bn3)
    if block_type is Mlp and not _has_layer(block, "norm"):
        return PrunableGroup([block.fc1], block.fc2)
    if block_type is InvertedResidual and not _has_layer(block, "conv_s2d"):
        return _create_inverted_residual_group(block)
    return None


def _create_inverted_residual_group(block: Any) -> PrunableGroup | None:
    convolutions = (block.conv_pw, block.conv_dw, block.conv_pwl)
    if not all(isinstance(layer, nn.Conv2d) for layer in convolutions):
        return None
    if block.conv_dw.weight.shape[1] != 1:  # grouped, not depthwise
        return None
    producers = [block.conv_pw, block.bn1, block.conv_dw, block.bn2]
    if not _has_layer(block, "se"):
        return PrunableGroup(producers, block.conv_pwl, block.bn3)
    if type(block.se) is not SqueezeExcite:
        return None
    producers.append(block.se.conv_expand)
    return PrunableGroup(producers, block.conv_pwl, block.bn3, block.se.conv_reduce)


def _has_layer(block: nn.Module, name: str) -> bool:
    """Return whether the optional layer `name` of `block` is present and is not an identity."""
    return not isinstance(getattr(block, name, None), nn.Identity | None)
