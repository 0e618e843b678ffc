"""Structured pruning of a block's hidden channels, with least-squares reconstruction.

This is Optimal Brain Surgeon (Hassibi and Stork, NIPS 1992) applied to whole channels. The consumer
layer is refitted by least squares to reproduce its original output from the remaining channels.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dgdeploy.training.models.channels import PrunableGroup

_PATCHES_PER_IMAGE = 64
_RIDGE_FRACTION = 0.02  # of the mean variance
_MIN_RIDGE = 1e-12
_RANKING_ROUND_COUNT = 8


@dataclass(frozen=True)
class PruningPlan:
    """The input statistics of one block's consumer layer, and the ranking of its channels."""

    mean: Tensor
    covariance: Tensor
    ranked_channels: Tensor
    """The channel indices, most important first."""

    @torch.no_grad()
    def prune_group(self, group: PrunableGroup, width: int) -> None:
        """Prune `group` in place to its `width` most important channels, and refit its consumer."""
        consumer = group.consumer
        kept_channels = self.ranked_channels[:width].sort().values
        old_weight = consumer.weight.flatten(1)
        kept_columns = _get_column_indices(kept_channels, old_weight.shape[1] // group.width)
        cross_covariance = self.covariance[kept_columns]
        cholesky_factor = torch.linalg.cholesky(cross_covariance[:, kept_columns])
        new_weight = torch.cholesky_solve(cross_covariance @ old_weight.T, cholesky_factor).T
        bias_correction = old_weight @ self.mean - new_weight @ self.mean[kept_columns]
        group.keep_channels(kept_channels)
        consumer.weight.copy_(new_weight.reshape(consumer.weight.shape))
        if consumer.bias is None:
            group.output_norm.running_mean -= bias_correction
        else:
            consumer.bias += bias_correction


@torch.no_grad()
def plan_pruning(
    groups: Mapping[str, PrunableGroup], run_forward: Callable[[], object]
) -> dict[str, PruningPlan]:
    """Record the input of each group's consumer layer, and rank the group's channels.

    Args:
        groups: The prunable groups of a backbone, by block name.
        run_forward: Runs the backbone on the calibration images. It is called once.

    Returns:
        The plan of each group, by block name.
    """
    patch_batches: dict[str, list[Tensor]] = {name: [] for name in groups}
    generator = torch.Generator().manual_seed(0)

    def record_patches(name: str, consumer: Any, inputs: tuple[Tensor]) -> None:
        patch_batches[name].append(_sample_patches(consumer, inputs[0], generator))

    with ExitStack() as exit_stack:
        for name, group in groups.items():
            hook = group.consumer.register_forward_pre_hook(partial(record_patches, name))
            exit_stack.enter_context(hook)
        run_forward()

    plans = {}
    for name, group in groups.items():
        patches = torch.cat(patch_batches.pop(name)).float()
        mean = patches.mean(0)
        patches -= mean
        covariance = patches.T @ patches / len(patches)
        covariance.diagonal().add_(_RIDGE_FRACTION * covariance.diagonal().mean() + _MIN_RIDGE)
        plans[name] = PruningPlan(mean, covariance, _rank_channels(group, covariance))
    return plans


def _sample_patches(consumer: Any, inputs: Tensor, generator: torch.Generator) -> Tensor:
    """Return random rows of the im2col matrix of `inputs`, in bfloat16 to halve the memory."""
    if consumer.weight.ndim == 2:
        patches = inputs.reshape(len(inputs), -1, 1, inputs.shape[-1])
    else:
        kernel_height, kernel_width = consumer.kernel_size
        padding_y, padding_x = consumer.padding
        stride_y, stride_x = consumer.stride
        padded = F.pad(inputs, (padding_x, padding_x, padding_y, padding_y)).permute(0, 2, 3, 1)
        patches = padded.unfold(1, kernel_height, stride_y).unfold(2, kernel_width, stride_x)
    row_count, column_count = patches.shape[1:3]
    positions = torch.randperm(row_count * column_count, generator=generator)[:_PATCHES_PER_IMAGE]
    sampled_patches = patches[:, positions // column_count, positions % column_count]
    return sampled_patches.flatten(2).flatten(0, 1).bfloat16()


def _rank_channels(group: PrunableGroup, covariance: Tensor) -> Tensor:
    """Return the channels by descending importance, from greedy removal of one at a time.

    For speed, each round considers only twice as many candidates as it removes.
    """
    weight = group.consumer.weight.flatten(1)
    if norm := group.output_norm:  # measure the error at the block's output
        weight = weight * (norm.weight * torch.rsqrt(norm.running_var + norm.eps))[:, None]
    remaining = _LinearRegression(
        channels=torch.arange(group.width, device=weight.device),
        weight=weight,
        inverse_covariance=torch.cholesky_inverse(torch.linalg.cholesky(covariance)),
    )
    removal_order: list[int] = []
    for remaining_round_count in range(_RANKING_ROUND_COUNT, 1, -1):
        removal_count = len(remaining.channels) // remaining_round_count
        sorted_indices = remaining.compute_removal_errors().argsort(stable=True)
        candidates = remaining.select_channels(sorted_indices[: 2 * removal_count])
        removed_channels = []
        for _ in range(removal_count):
            channel = int(candidates.channels[candidates.compute_removal_errors().argmin()])
            removed_channels.append(channel)
            candidates = candidates.remove_channels([channel])
        remaining = remaining.remove_channels(removed_channels)
        removal_order.extend(removed_channels)
    ranked_channels = [*remaining.channels.tolist(), *reversed(removal_order)]
    return torch.tensor(ranked_channels, device=weight.device)


class _LinearRegression(NamedTuple):
    """A consumer's weights for a subset of channels, with their block of the inverse covariance."""

    channels: Tensor
    weight: Tensor
    inverse_covariance: Tensor

    @property
    def kernel_area(self) -> int:
        """The number of weight columns per channel."""
        return len(self.inverse_covariance) // len(self.channels)

    def compute_removal_errors(self) -> Tensor:
        """Return, for each channel, the increase in squared error if only it is removed."""
        shape = (len(self.channels), self.kernel_area)
        blocks = self.inverse_covariance.reshape(*shape, *shape)
        diagonal_blocks = blocks.diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        weights = self.weight.reshape(-1, *shape).transpose(0, 1)
        errors: Tensor = (weights @ torch.linalg.inv(diagonal_blocks) * weights).sum((1, 2))
        return errors

    def select_channels(self, indices: Tensor) -> "_LinearRegression":
        """Return the subset at `indices` of `channels`, without refitting."""
        columns = _get_column_indices(indices, self.kernel_area)
        inverse = self.inverse_covariance.index_select(0, columns).index_select(1, columns)
        return _LinearRegression(self.channels[indices], self.weight[:, columns], inverse)

    def remove_channels(self, channels: list[int]) -> "_LinearRegression":
        """Return the other channels, refitted to compensate for the removal of `channels`."""
        is_removed = torch.isin(self.channels, self.channels.new_tensor(channels))
        kept_indices = (~is_removed).nonzero()[:, 0]
        kept_columns = _get_column_indices(kept_indices, self.kernel_area)
        removed_columns = _get_column_indices(is_removed.nonzero()[:, 0], self.kernel_area)
        removed_rows = self.inverse_covariance[removed_columns]
        cross_block = removed_rows[:, kept_columns]
        compensation = torch.linalg.solve(removed_rows[:, removed_columns], cross_block)
        kept = self.select_channels(kept_indices)
        return _LinearRegression(
            channels=kept.channels,
            weight=kept.weight - self.weight[:, removed_columns] @ compensation,
            inverse_covariance=kept.inverse_covariance - cross_block.T @ compensation,
        )


def _get_column_indices(channels: Tensor, kernel_area: int) -> Tensor:
    """Return the columns of a flattened weight matrix that belong to `channels`."""
    offsets = torch.arange(kernel_area, device=channels.device)
    return (channels[:, None] * kernel_area + offsets).flatten()
