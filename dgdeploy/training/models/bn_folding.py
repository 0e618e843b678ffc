"""Fold BatchNorm layers with frozen statistics into their convolutions during training.

A frozen BatchNorm is a scale and an offset for each channel. Applying them to the weights of the
preceding convolution gives the same outputs and gradients, and saves several passes over every
feature map. PyTorch's `fuse_conv_bn_weights` would detach the gradient.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from timm.layers import BatchNormAct2d, Conv2dSame, pad_same
from torch import Tensor, nn

from dgdeploy.training.models.backbones import is_close, make_probe_images

ConvBatchNormPair = tuple[nn.Conv2d, nn.BatchNorm2d]

_FOLDING_TOLERANCE = 1e-3


def list_batchnorms(module: nn.Module) -> list[nn.BatchNorm2d]:
    """Return the `BatchNorm2d` layers of `module`."""
    return [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]


@torch.no_grad()
def find_foldable_pairs(backbone: nn.Module, shape: tuple[int, int]) -> list[ConvBatchNormPair]:
    """Find each convolution whose output is the input of a BatchNorm, by running `backbone`.

    Args:
        backbone: The module to search. It is left in evaluation mode.
        shape: The input height and width.

    Returns:
        The pairs, or an empty list if folding them changes the output of `backbone`.
    """
    outputs: list[tuple[Tensor, nn.Conv2d]] = []
    pairs: list[ConvBatchNormPair] = []

    def record_convolution_output(convolution: nn.Conv2d, _: object, output: Tensor) -> None:
        outputs.append((output, convolution))

    def match_batchnorm_input(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        pairs.extend((convolution, norm) for output, convolution in outputs if output is inputs[0])

    images = make_probe_images(backbone.eval(), shape)
    with ExitStack() as hooks:
        for module in backbone.modules():
            if type(module) in (nn.Conv2d, Conv2dSame):
                hooks.enter_context(module.register_forward_hook(record_convolution_output))
            elif type(module) in (nn.BatchNorm2d, BatchNormAct2d) and module.affine:
                hooks.enter_context(module.register_forward_pre_hook(match_batchnorm_input))
        expected = backbone(images)
    with fold_batchnorms(pairs):
        actual = backbone(images)
    # In a pre-activation network a shortcut also reads the convolution, so folding would change it.
    return pairs if is_close(actual, expected, _FOLDING_TOLERANCE) else []


@contextmanager
def fold_batchnorms(pairs: list[ConvBatchNormPair]) -> Iterator[None]:
    """Within the block, run each of `pairs` as one convolution. No parameter is modified."""
    for convolution, norm in pairs:
        vars(convolution)["forward"] = partial(_run_folded_convolution, convolution, norm)
        vars(norm)["forward"] = getattr(norm, "act", nn.Identity()).forward
    try:
        yield
    finally:
        for module in {module for pair in pairs for module in pair}:
            del module.forward


def _run_folded_convolution(convolution: nn.Conv2d, norm: nn.BatchNorm2d, inputs: Tensor) -> Tensor:
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    bias = 0 if convolution.bias is None else convolution.bias
    offset = norm.bias + (bias - norm.running_mean) * scale
    weight = convolution.weight * scale.view(-1, 1, 1, 1)
    if isinstance(convolution, Conv2dSame):
        kernel_size, stride = list(convolution.kernel_size), list(convolution.stride)
        inputs = pad_same(inputs, kernel_size, stride, list(convolution.dilation))
    outputs: Tensor = convolution._conv_forward(inputs, weight, offset)
    return outputs
