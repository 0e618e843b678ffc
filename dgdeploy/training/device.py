"""The device and precision of training, and the process settings that they need."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from timm.layers import Attention
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dgdeploy.config.schema import TrainConfig
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.system_info import count_usable_cores, get_cpu_name

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MAX_UNFUSED_ATTENTION_PIXELS = 320 * 320  # unfused attention's memory is quadratic in this
_M_TRIM_THRESHOLD = -1  # from malloc.h
_M_MMAP_MAX = -4
_MAX_C_INT = 2**31 - 1


@dataclass(frozen=True)
class DeviceContext:
    """The device and precision of the backbone. Heads and losses are always fp32."""

    device: torch.device
    precision: str = "fp32"

    @contextmanager
    def apply_settings(self) -> Iterator[None]:
        """Apply the PyTorch settings that training needs, and restore them after the block.

        On a GPU, these are the current device and the cuDNN flags. On a CPU, the thread count is
        limited to the usable cores. The global generators are restored too, because training
        reseeds them.
        """
        if self.device.type == "cuda":
            with (
                torch.cuda.device(self.device),
                torch.random.fork_rng([self.device]),
                # A resumed run must equal an uninterrupted one, and the reference logits must be
                # true fp32, whereas cuDNN rounds to TF32 by default.
                torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
            ):
                yield
            return
        thread_count = torch.get_num_threads()
        torch.set_num_threads(min(thread_count, count_usable_cores()))
        try:
            with torch.random.fork_rng([]):
                yield
        finally:
            torch.set_num_threads(thread_count)

    def use_precision(self) -> torch.autocast:
        """Return the mixed-precision context, which is disabled for fp32."""
        if self.precision == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, _DTYPES[self.precision])

    def upload_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a CPU tensor on the device, without waiting for a GPU's queued work."""
        if self.device.type == "cuda":
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)

    def inference_context(self) -> AbstractContextManager[object]:
        """Return the fastest context in this precision for passes that need no gradient."""
        is_cpu_fp32 = self.device.type == "cpu" and self.precision == "fp32"
        if is_cpu_fp32 and torch.backends.mkldnn.is_available():
            return _OneDnnLinear()
        return self.use_precision()

    def configure_attention(self, backbone: nn.Module, shape: tuple[int, int]) -> None:
        """Disable fused attention in bf16 on a CPU, where it takes over twice as long."""
        is_cpu_bf16 = self.device.type == "cpu" and self.precision == "bf16"
        if is_cpu_bf16 and math.prod(shape) <= _MAX_UNFUSED_ATTENTION_PIXELS:
            for layer in backbone.modules():
                if isinstance(layer, Attention):
                    layer.fused_attn = False  # type: ignore[misc]

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)}, {self.precision}"
        return f"{get_cpu_name()}, {torch.get_num_threads()} threads, {self.precision}"


class _OneDnnLinear(TorchFunctionMode):
    """Runs a ViT's fp32 linear layers in oneDNN. MKL takes twice as long on AMD processors."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and args[0].ndim == 3 and args[0].dtype == torch.float32:
            return func(args[0].contiguous().to_mkldnn(), *args[1:], **kwargs).to_dense()
        return func(*args, **kwargs)


def select_device(config: TrainConfig) -> DeviceContext:
    """Resolve `train.device` and `train.precision`.

    Raises:
        DgdeployError: If `train.device` is "cuda" and PyTorch finds no GPU.
    """
    has_cuda = torch.cuda.is_available()
    if config.device == "cuda" and not has_cuda:
        raise DgdeployError(
            "train.device = 'cuda', but PyTorch finds no GPU. Check `nvidia-smi`, or train with "
            "train.device = 'cpu'."
        )
    if has_cuda and config.device != "cpu":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        with torch.cuda.device(device):
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        fastest_precision = "bf16" if has_bf16 else "fp16"
    else:
        device = torch.device("cpu")
        # oneDNN also reports bf16 support where it would emulate it, which is slower than fp32.
        fastest_precision = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    precision = fastest_precision if config.precision == "auto" else config.precision
    return DeviceContext(device, precision)


def configure_process() -> None:
    """Make glibc keep freed memory for the rest of the process, which speeds up CPU training.

    By default, glibc returns each large tensor to the kernel, so every step causes page faults.
    The change cannot be undone, so the training commands call this function and the Python API
    does not. It has no effect with another C library.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _MAX_C_INT)
