"""Locate feature maps inside any backbone, by running it on probe images."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dgdeploy.training.models.backbones import evaluation_mode, is_close, make_probe_images

Layout = Literal["NCHW", "NHWC", "NLC"]

_STYLE_STRIDE = 8
_POOLING_TOLERANCE = 1e-5


@dataclass(frozen=True)
class FeatureMap:
    """A module's output that holds one feature vector for each position in the image."""

    module_name: str
    layout: Layout
    prefix_count: int = 0
    """In NLC, the number of class and register tokens before the patches."""
    stride: int = 0
    """In NLC, the distance between adjacent patches, in pixels."""

    def flatten_positions(self, output: Tensor) -> Tensor:
        """Return the module's `output` as images x channels x positions."""
        if self.layout == "NCHW":
            return output.flatten(2)
        return output.flatten(1, -2)[:, self.prefix_count :].mT

    def to_nchw(self, output: Tensor, image_shape: tuple[int, int]) -> Tensor:
        """Return the module's `output` for images of `image_shape` as NCHW, without the prefix."""
        if self.layout == "NLC":
            patches = self.flatten_positions(output)
            grid_shape = _find_grid_shape(patches.shape[2], image_shape, self.stride)
            if grid_shape is None:
                raise ValueError(
                    f"the {patches.shape[2]} tokens of {self.module_name} do not form a grid"
                )
            return patches.reshape(*patches.shape[:2], *grid_shape)
        return output.permute(0, 3, 1, 2) if self.layout == "NHWC" else output

    def from_nchw(self, grid: Tensor, output: Tensor) -> Tensor:
        """Invert `to_nchw` for `grid`, with the prefix tokens of `output`."""
        if self.layout == "NLC":
            return torch.cat([output[:, : self.prefix_count], grid.flatten(2).mT], 1)
        return grid.permute(0, 2, 3, 1) if self.layout == "NHWC" else grid


def find_pooled_map(backbone: nn.Module, shape: tuple[int, int]) -> FeatureMap | None:
    """Find the map whose mean over positions is the backbone's feature.

    Args:
        backbone: A backbone with its final weights. A new BatchNorm would pass as an identity.
        shape: The input height and width.

    Returns:
        None if the feature is a class token, or if layers follow the pooling.
    """
    outputs, features = _record_outputs(backbone, shape)
    prefix_count = getattr(backbone, "num_prefix_tokens", 0)
    for name, output in reversed(outputs.items()):
        candidates = [FeatureMap(name, "NCHW"), FeatureMap(name, "NHWC")]
        if output.ndim == 3:
            candidates = [FeatureMap(name, "NLC", prefix_count)]
        for candidate in candidates:
            vectors = candidate.flatten_positions(output)
            if vectors.shape[2] > 1 and is_close(vectors.mean(2), features, _POOLING_TOLERANCE):
                return candidate
    return None


def find_style_map(backbone: nn.Module, shape: tuple[int, int]) -> FeatureMap | None:
    """Find the early feature map that `stylize` modifies.

    Args:
        backbone: A timm model.
        shape: The input height and width.

    Returns:
        The stage that timm's `feature_info` declares, if its output is one spatial tensor.
        Otherwise the first convolution whose stride is nearest to 8, or None if there is none.
    """
    outputs, _ = _record_outputs(backbone, shape)
    if declared_map := next(_iter_declared_maps(backbone, outputs, shape), None):
        return declared_map
    log_distances = {}
    for name, output in outputs.items():
        if isinstance(backbone.get_submodule(name), nn.Conv2d) and output[0, 0].numel() > 1:
            stride = shape[0] / output.shape[2]
            log_distances[name] = abs(round(math.log2(stride / _STYLE_STRIDE)))
    if not log_distances:
        return None
    return FeatureMap(min(log_distances, key=lambda name: log_distances[name]), "NCHW")


def _iter_declared_maps(
    backbone: Any, outputs: dict[str, Tensor], shape: tuple[int, int]
) -> Iterator[FeatureMap]:
    """Yield a ViT's block at a quarter of its depth, then the last stage at stride 8."""
    stages = list(getattr(backbone, "feature_info", ()))
    has_one_stride = len({str(stage["reduction"]) for stage in stages}) == 1
    candidates = [stage for stage in stages if stage["reduction"] == _STYLE_STRIDE][-1:]
    if stages and (has_one_stride or hasattr(backbone, "num_prefix_tokens")):
        candidates.insert(0, stages[max(0, len(stages) // 4 - 1)])
    for stage in candidates:
        name = stage["module"]
        output = outputs.get(name)
        if output is None:
            continue
        if output.ndim == 4:
            channel_count = stage["num_chs"]
            declares_nhwc = getattr(backbone, "output_fmt", None) == "NHWC"
            has_nhwc_shape = output.shape[1] != channel_count and output.shape[3] == channel_count
            yield FeatureMap(name, "NHWC" if declares_nhwc or has_nhwc_shape else "NCHW")
        elif has_one_stride:  # a hierarchical transformer, such as Hiera, may reorder its tokens
            stride = stage["reduction"]
            # XCiT and CaiT add their class token only after these blocks.
            for prefix_count in (getattr(backbone, "num_prefix_tokens", 0), 0):
                patch_count = output.shape[1] - prefix_count
                if isinstance(stride, int) and _find_grid_shape(patch_count, shape, stride):
                    yield FeatureMap(name, "NLC", prefix_count, stride)


def _find_grid_shape(
    patch_count: int, image_shape: tuple[int, int], stride: int
) -> tuple[int, int] | None:
    """Return the height and width of a grid of `patch_count` patches, or None if none matches.

    A patch embedding either drops or pads a partial patch at the edge.
    """
    for round_size in (math.floor, math.ceil):
        height, width = (round_size(side / stride) for side in image_shape)
        if height * width == patch_count:
            return height, width
    return None


@torch.no_grad()
def _record_outputs(
    backbone: nn.Module, shape: tuple[int, int]
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the 3-D and 4-D outputs of modules that run once, in order, and the feature."""
    images = make_probe_images(backbone, shape)
    outputs: dict[str, Tensor] = {}
    call_counts: Counter[str] = Counter()

    def record_output(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        call_counts[name] += 1
        if isinstance(output, Tensor) and output.ndim in (3, 4) and len(output) == len(images):
            outputs[name] = output

    with ExitStack() as hooks, evaluation_mode(backbone):
        for name, module in backbone.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(record_output, name)))
        features = backbone(images)
    return {name: output for name, output in outputs.items() if call_counts[name] == 1}, features
