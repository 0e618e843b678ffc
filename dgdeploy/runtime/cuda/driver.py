"""GPU access through the CUDA driver API, which does not need a matching CUDA toolkit."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from dgdeploy.errors import DgdeployError, ModelError
from dgdeploy.formatting import format_install_command

GPU_ORDINAL = 0
_MAX_NAME_LENGTH = 256


@dataclass
class Gpu:
    """The first GPU that `CUDA_VISIBLE_DEVICES` makes visible."""

    name: str
    compute_capability: str
    cuda_version: tuple[int, int]
    """The newest CUDA version that the driver supports."""
    _device: Any
    process_id: int = field(default_factory=os.getpid)
    """The process that initialized CUDA."""

    def check_process(self) -> None:
        """Raise `ModelError` in a process that inherited CUDA's state through a fork."""
        if self.process_id != os.getpid():
            raise ModelError(
                f"Process {self.process_id} initialized CUDA before it forked this process, and "
                "CUDA does not work after a fork. Open the model only in the child (without "
                "gunicorn's --preload), or use the 'spawn' start method."
            )

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        """Make the GPU's primary context current on this thread for the duration of the block."""
        from cuda.bindings import driver

        self.check_process()
        call_driver(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            call_driver(driver.cuCtxPopCurrent)

    @cached_property
    def _context(self) -> Any:
        """The primary context, which all libraries share. It is never released."""
        from cuda.bindings import driver

        return call_driver(driver.cuDevicePrimaryCtxRetain, self._device)


def call_driver(function: Callable[..., Any], *arguments: object) -> Any:
    """Call a CUDA driver `function`, and return its output value, or None if it has none.

    Raises:
        ModelError: The driver is missing, or the function returned an error status.
    """
    try:
        status, *values = function(*arguments)
    except RuntimeError as error:  # the bindings cannot find the driver, or this function in it
        raise ModelError(
            "CUDA's driver is missing or too old. "
            'A CUDA 12 driver needs `pip install "cuda-bindings<13"`.'
        ) from error
    if status:
        raise ModelError(f"{function.__name__} failed with {status.name}.")
    return values[0] if values else None


@cache
def find_gpu() -> Gpu:
    """Initialize CUDA and return the GPU. Check `get_gpu_unavailable_reason` first."""
    from cuda.bindings import driver

    call_driver(driver.cuInit, 0)
    device = call_driver(driver.cuDeviceGet, GPU_ORDINAL)
    name = (
        call_driver(driver.cuDeviceGetName, _MAX_NAME_LENGTH, device).partition(b"\0")[0].decode()
    )
    major, minor = (
        call_driver(driver.cuDeviceGetAttribute, attribute, device)
        for attribute in (
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    version = call_driver(driver.cuDriverGetVersion)
    cuda_version = (version // 1000, version % 1000 // 10)  # encoded as 1000 * major + 10 * minor
    return Gpu(name, f"{major}.{minor}", cuda_version, device)


def get_gpu_unavailable_reason(extra: str) -> str | None:
    """Return why no GPU is usable, or None. `extra` is the extra that installs CUDA's bindings."""
    try:
        find_gpu()
    except ImportError:
        command = format_install_command(extra)
        return f"It needs an NVIDIA GPU and CUDA's Python bindings. Run: {command}"
    except DgdeployError as error:
        return f"No NVIDIA GPU was found: {error} See whether `nvidia-smi` lists one."
    return None
