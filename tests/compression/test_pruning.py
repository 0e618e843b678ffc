import copy

import pytest
import torch
from timm.layers import Mlp
from timm.models._efficientnet_blocks import InvertedResidual
from timm.models.resnet import BasicBlock, Bottleneck
from torch import nn

from dgdeploy.compression.pruning import plan_pruning
from dgdeploy.training.models.channels import find_prunable_groups, set_widths

# The constructor and input shape of each block. All have 32 hidden channels.
BLOCKS = {
    "basic": (lambda: BasicBlock(32, 32), (32, 6, 5)),
    "bottleneck": (lambda: Bottleneck(128, 32), (128, 6, 5)),
    "inverted_residual": (lambda: InvertedResidual(16, 16, exp_ratio=2), (16, 6, 5)),
    "mlp": (lambda: Mlp(24, 32), (30, 24)),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("block_type", BLOCKS)
@torch.no_grad()
def test_pruning_removes_duplicate_channels_and_reconstructs_output(block_type, seed):
    torch.manual_seed(seed)
    create_block, input_shape = BLOCKS[block_type]
    model = nn.Sequential(create_block()).eval()
    inputs = torch.randn(200, *input_shape)
    (group,) = find_prunable_groups(model).values()
    source_channels = torch.randperm(32) % 24  # 8 channels occur twice
    for layer in group.producers:
        for tensor in layer.state_dict().values():
            if tensor.ndim:
                tensor.copy_(tensor[source_channels])
    expected = model(inputs)

    truncated_model = copy.deepcopy(model)
    set_widths(truncated_model, {"0": 24})
    pruned_model = copy.deepcopy(model)
    (pruning_plan,) = plan_pruning({"0": group}, lambda: model(inputs)).values()
    assert sorted(pruning_plan.ranked_channels.tolist()) == list(range(32))
    pruning_plan.prune_group(find_prunable_groups(pruned_model)["0"], 24)
    assert find_prunable_groups(pruned_model)["0"].width == 24
    pruned_error = (pruned_model(inputs) - expected).square().mean()
    truncated_error = (truncated_model(inputs) - expected).square().mean()
    assert pruned_error < truncated_error / 20
    truncated_model.load_state_dict(pruned_model.state_dict())
