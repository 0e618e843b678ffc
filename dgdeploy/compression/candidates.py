"""Student architectures for a FLOPs target: a smaller input, pruned blocks, or both."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from timm.layers import PatchEmbed
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from dgdeploy.array_types import ImageArray
from dgdeploy.compression.student import StudentFactory
from dgdeploy.errors import DgdeployError
from dgdeploy.training.image_cache import resize_images, to_float_nchw
from dgdeploy.training.models.backbones import (
    has_fixed_size,
    measure_feature_width,
    report_backbone_errors,
)
from dgdeploy.utils.progress import track_progress

Shape = tuple[int, int]

_MIN_INPUT_SIZE = 16
# Input sizes and block widths are multiples of 16, because processors work on 16 channels at a
# time. Values that are small, relative to _ALIGNMENT_THRESHOLD, are multiples of 4.
_COARSE_ALIGNMENT = 16
_FINE_ALIGNMENT = 4
_ALIGNMENT_THRESHOLD = 64
_WIDTH_FRACTIONS = (2 / 8, 3 / 8, 4 / 8, 5 / 8, 6 / 8, 7 / 8)
_SIMILAR_ERROR_RATIO = 1.5
_SENSITIVITY_BATCH_COUNT = 4  # the batches on which each block is pruned alone
_MIN_LOGIT_ERROR = 1e-12  # keeps its logarithm finite


class Candidate(NamedTuple):
    """A student architecture."""

    shape: Shape
    """The input height and width."""
    widths: dict[str, int]
    """The hidden width of each pruned block."""
    flops_reduction: float
    """The parent's FLOPs divided by the student's."""


class _PruningStep(NamedTuple):
    """The reduction of one block to its next smaller width."""

    cost: float
    """The added logit error divided by `saved_flops_fraction`."""
    block_name: str
    width: int
    saved_flops_fraction: float


class CandidateGenerator:
    """Selects student architectures by their logit error before any fine-tuning.

    Args:
        student_factory: Holds the parent model and prunes copies of it.
        batches: The source images that the logit error is measured on.
    """

    def __init__(self, student_factory: StudentFactory, batches: Sequence[ImageArray]) -> None:
        self._factory = student_factory
        self._parent_config = student_factory.run.recipe.model
        self._device = student_factory.device_context.device
        self._batches = [
            to_float_nchw(torch.as_tensor(batch, device=self._device)) for batch in batches
        ]
        backbone = student_factory.model.backbone
        self._parent_flops = self._count_flops(backbone, self._parent_config.shape)
        self._parent_logits = self._compute_logits(backbone, self._parent_config.shape)

        block_names = student_factory.widths
        self._pruning_steps: list[_PruningStep] = []
        for name in track_progress(block_names, "Measuring block sensitivity", len(block_names)):
            self._pruning_steps.extend(self._iter_pruning_steps(name))
        self._pruning_steps.sort(key=lambda step: step.cost)

    def select_candidate(self, target_reduction: float) -> Candidate | None:
        """Return a candidate with about `target_reduction` times fewer FLOPs, or None if none has.

        Among the candidates whose logit error is near the minimum, it has the smallest input,
        which also has the least memory traffic.
        """
        scored_candidates = []
        for shape in self._iter_input_shapes():
            unpruned_backbone = self._factory.prune_backbone(shape, {})
            size_reduction = self._parent_flops / self._count_flops(unpruned_backbone, shape)
            widths = self._select_widths(size_reduction, target_reduction)
            if widths is not None:
                backbone = self._factory.prune_backbone(shape, widths)
                flops_reduction = self._parent_flops / self._count_flops(backbone, shape)
                error = self._compute_logit_error(backbone, shape)
                scored_candidates.append((error, Candidate(shape, widths, flops_reduction)))
            if size_reduction >= target_reduction:
                break

        min_error = min((error for error, _ in scored_candidates), default=0)
        for error, candidate in reversed(scored_candidates):
            if error <= _SIMILAR_ERROR_RATIO * min_error:
                return candidate
        return None

    def _select_widths(
        self, size_reduction: float, target_reduction: float
    ) -> dict[str, int] | None:
        """Apply the cheapest pruning steps up to `target_reduction`. Return None if unreachable.

        `size_reduction` is the FLOPs reduction that the input size gives without pruning.
        """
        widths = {}
        remaining_flops_fraction = 1.0
        for step in self._pruning_steps:
            if size_reduction / remaining_flops_fraction >= target_reduction:
                break
            widths[step.block_name] = step.width
            remaining_flops_fraction -= step.saved_flops_fraction
        if size_reduction / remaining_flops_fraction < target_reduction:
            return None
        return {name: widths[name] for name in self._factory.widths if name in widths}

    def _iter_pruning_steps(self, block_name: str) -> Iterator[_PruningStep]:
        """Yield the steps from a block's full width down to a quarter of it.

        The logit error is measured at up to three widths, and interpolated geometrically.
        """
        full_width = self._factory.widths[block_name]
        widths = _list_pruned_widths(full_width)
        if not widths:
            return
        shape = self._parent_config.shape
        measured_widths = sorted({widths[0], widths[len(widths) // 2], widths[-1]})
        backbones = [
            self._factory.prune_backbone(shape, {block_name: width}) for width in measured_widths
        ]
        measured_errors = [
            self._compute_logit_error(backbone, shape, _SENSITIVITY_BATCH_COUNT) + _MIN_LOGIT_ERROR
            for backbone in backbones
        ]
        max_saved_fraction = 1 - self._count_flops(backbones[0], shape) / self._parent_flops
        flops_fraction_per_channel = max_saved_fraction / (full_width - measured_widths[0])

        previous_width = full_width
        previous_error = 0.0
        cost = 0.0
        for width in reversed(widths):
            error = np.exp(np.interp(width, measured_widths, np.log(measured_errors)))
            saved_fraction = flops_fraction_per_channel * (previous_width - width)
            # Costs must not decrease, so that sorting keeps a block's steps in order.
            cost = max(cost, (error - previous_error) / saved_fraction)
            yield _PruningStep(cost, block_name, width, saved_fraction)
            previous_width = width
            previous_error = error

    def _iter_input_shapes(self) -> Iterator[Shape]:
        """Yield aligned input shapes from the parent's downward, near its aspect ratio."""
        backbone = self._factory.model.backbone
        parent_shape = self._parent_config.shape
        yield parent_shape
        if has_fixed_size(self._parent_config.backbone) and not hasattr(backbone, "set_input_size"):
            return
        parent_size = min(parent_shape)
        alignment = _get_size_alignment(backbone, parent_size)
        max_size = (parent_size - 1) // alignment * alignment
        for size in range(max_size, _MIN_INPUT_SIZE - 1, -alignment):
            height, width = (
                _round_to_multiple(side * size / parent_size, alignment) for side in parent_shape
            )
            if self._supports_shape((height, width)):
                yield height, width

    def _supports_shape(self, shape: Shape) -> bool:
        """Return whether the backbone runs at `shape`, which may be below its minimum size."""
        try:
            with report_backbone_errors(self._parent_config.backbone, shape):
                backbone = self._factory.prune_backbone(shape, {})
            measure_feature_width(backbone, self._parent_config.backbone, shape)
        except DgdeployError:
            return False
        return True

    @torch.no_grad()
    def _count_flops(self, backbone: nn.Module, shape: Shape) -> int:
        with FlopCounterMode(display=False) as counter:
            backbone(torch.zeros(1, 3, *shape, device=self._device))
        return max(1, counter.get_total_flops())

    def _compute_logit_error(
        self, backbone: nn.Module, shape: Shape, batch_count: int | None = None
    ) -> float:
        """Return 1 - cosine similarity of the double-centered logits of `backbone` and the parent.

        This ignores a global scale and per-class offsets, which fine-tuning corrects quickly. It
        uses the first `batch_count` batches, by default all.
        """
        logits = self._compute_logits(backbone, shape, batch_count)
        actual = _double_center(logits).flatten().double()
        expected = _double_center(self._parent_logits[: len(logits)]).flatten().double()
        return max(0, 1 - float(torch.cosine_similarity(actual, expected, 0)))

    @torch.no_grad()
    def _compute_logits(
        self, backbone: nn.Module, shape: Shape, batch_count: int | None = None
    ) -> Tensor:
        model = self._factory.model
        features = []
        for batch in self._batches[:batch_count]:
            with self._factory.device_context.use_precision():
                features.append(backbone((resize_images(batch, shape) - model.mean) / model.std))
        return model.head.forward(torch.cat(features).float())


def _list_pruned_widths(full_width: int) -> list[int]:
    """Return the aligned widths that a block may be pruned to, in ascending order."""
    alignment = _COARSE_ALIGNMENT if full_width >= _ALIGNMENT_THRESHOLD else _FINE_ALIGNMENT
    widths = {_round_to_multiple(full_width * fraction, alignment) for fraction in _WIDTH_FRACTIONS}
    return sorted(width for width in widths if 0 < width < full_width)


def _get_size_alignment(backbone: nn.Module, parent_size: int) -> int:
    """Return the number that input sides must be a multiple of: a ViT's patch size, or 16 or 4."""
    patch_sizes: list[int] = [
        module.patch_size[0] for module in backbone.modules() if isinstance(module, PatchEmbed)
    ]
    if patch_sizes:
        return max(patch_sizes)
    return _COARSE_ALIGNMENT if parent_size > _ALIGNMENT_THRESHOLD else _FINE_ALIGNMENT


def _round_to_multiple(value: float, alignment: int) -> int:
    """Round `value` to the nearest multiple of `alignment`."""
    return alignment * round(value / alignment)


def _double_center(logits: Tensor) -> Tensor:
    return logits - logits.mean(0) - logits.mean(1, keepdim=True) + logits.mean()
