"""Equivalent forms of timm layers that the ONNX exporter or a backend computes incorrectly."""

from typing import Any

import torch
from timm.models.hiera import MaskUnitAttention
from timm.models.naflexvit import NaFlexEmbeds
from torch import nn


def replace_unexportable_operations(model: nn.Module, shape: tuple[int, int]) -> None:
    """Modify `model` in place, without changing its outputs for images of `shape`."""
    for module in model.modules():
        if isinstance(module, MaskUnitAttention):  # the exporter has no fused attention in 5-D
            module.fused_attn = False  # type: ignore[misc]
        elif isinstance(module, NaFlexEmbeds) and module.pos_embed_type == "learned":
            _precompute_position_embedding(module, shape)


@torch.no_grad()
def _precompute_position_embedding(embedding_layer: Any, shape: tuple[int, int]) -> None:
    """Store the embedding at the patch grid's size: an antialiased Resize differs from PyTorch."""
    height, width = embedding_layer.dynamic_feat_size(shape)
    embedding = embedding_layer.pos_embed.new_zeros(
        1, height * width, embedding_layer.pos_embed.shape[-1]
    )
    embedding_layer._apply_learned_pos_embed(embedding, [height, width])
    embedding_layer.pos_embed = nn.Parameter(embedding.view(1, height, width, -1))
