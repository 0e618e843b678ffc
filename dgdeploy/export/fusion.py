"""Structural reparameterization: parallel training branches become one convolution."""

import torch
from timm.utils import reparameterize_model
from torch import nn

_FUSION_METHODS = ("fuse", "reparameterize", "switch_to_deploy")  # timm calls one of these
_RELATIVE_TOLERANCE = 1e-3


@torch.no_grad()
def fuse_branches(backbone: nn.Module, shape: tuple[int, int]) -> nn.Module:
    """Fuse the branches of RepVGG, MobileOne, FastViT, RepViT and similar backbones.

    Args:
        backbone: A backbone on the CPU, in evaluation mode. It is not modified.
        shape: The input height and width.

    Returns:
        A fused copy. `backbone` itself if it has nothing to fuse, or if timm's fusion fails or
        changes its features: the unfused backbone is slower, but correct.
    """
    if not any(hasattr(module, name) for module in backbone.modules() for name in _FUSION_METHODS):
        return backbone
    images = torch.randn(2, 3, *shape, generator=torch.Generator().manual_seed(0))
    try:
        fused: nn.Module = reparameterize_model(backbone).eval()
        actual = fused(images)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
        return backbone
    expected = backbone(images)
    max_error = (actual - expected).abs().max()
    return fused if max_error <= _RELATIVE_TOLERANCE * expected.abs().max() else backbone
