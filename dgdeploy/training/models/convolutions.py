"""A workaround for oneDNN's backward pass of strided 1x1 convolutions."""

from functools import partial

from torch import Tensor, nn

_MAX_VECTOR_WIDTH = 16  # fp32 values in an AVX-512 register; AVX2 has 8


def subsample_pointwise_inputs(backbone: nn.Module) -> None:
    """Replace the stride of 1x1 convolutions by a slice of their input, which is equivalent.

    In channels-last, oneDNN writes out of bounds when the input channels of such a convolution do
    not fill a vector register: the process crashes, or the weight gradient is wrong. Every channel
    count that leaves a partial register is rewritten. Parameters and their names do not change.

    Args:
        backbone: The module to modify in place. Do not export or reparameterize it afterwards.
    """
    for module in backbone.modules():
        if (
            isinstance(module, nn.Conv2d)
            and module.kernel_size == (1, 1)
            and module.stride != (1, 1)
            and module.padding == (0, 0)
            and module.weight.shape[1] % _MAX_VECTOR_WIDTH  # pruning leaves `in_channels` stale
        ):
            module.register_forward_pre_hook(partial(_subsample_input, module.stride))
            module.stride = (1, 1)


def _subsample_input(stride: tuple[int, ...], _module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]
