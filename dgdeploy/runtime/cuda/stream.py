"""A CUDA stream, with the buffers, events and graph that its work uses."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike, NDArray

from dgdeploy.runtime.cuda.device_frame import DeviceFrame
from dgdeploy.runtime.cuda.driver import call_driver


class Buffer(NamedTuple):
    """A pinned host array and a device allocation of the same size."""

    host: NDArray[Any]
    device: Any


class Stream:
    """A CUDA stream. Each method needs an active CUDA context, and none is thread-safe.

    Args:
        exit_stack: Frees the stream, its buffers and its events when it closes.
    """

    def __init__(self, exit_stack: ExitStack) -> None:
        self._exit_stack = exit_stack
        self._graph: Any = None
        # A non-blocking stream does not wait for the default stream, which the application may use.
        flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._stream = self._create_resource(driver.cuStreamCreate, flags, driver.cuStreamDestroy)
        self.handle = int(self._stream)

    def allocate_buffer(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        """Allocate pinned host memory and device memory for an array of `shape` and `dtype`."""
        byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
        host = self._create_resource(driver.cuMemAllocHost, byte_count, driver.cuMemFreeHost)
        device = self._create_resource(driver.cuMemAlloc, byte_count, driver.cuMemFree)
        pinned_memory = memoryview((ctypes.c_byte * byte_count).from_address(int(host)))
        return Buffer(np.frombuffer(pinned_memory, dtype).reshape(shape), device)

    def copy_to_device(self, buffer: Buffer, batch_size: int) -> None:
        """Enqueue a host-to-device copy of the first `batch_size` items of `buffer`."""
        host = buffer.host[:batch_size]
        call_driver(
            driver.cuMemcpyHtoDAsync, buffer.device, host.ctypes.data, host.nbytes, self._stream
        )

    def copy_device_frame(self, buffer: Buffer, frame: DeviceFrame) -> None:
        """Enqueue a copy of `frame` to the start of the device memory of `buffer`, unpadded."""
        height, width, channel_count = frame.shape
        row_size = width * channel_count
        if frame.row_pitch == row_size:
            byte_count = height * row_size
            call_driver(
                driver.cuMemcpyDtoDAsync, buffer.device, frame.address, byte_count, self._stream
            )
            return
        copy = driver.CUDA_MEMCPY2D()
        copy.srcMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.srcDevice = frame.address
        copy.srcPitch = frame.row_pitch
        copy.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.dstDevice = buffer.device
        copy.dstPitch = row_size
        copy.WidthInBytes = row_size
        copy.Height = height
        call_driver(driver.cuMemcpy2DAsync, copy, self._stream)

    def copy_to_host(self, buffer: Buffer, batch_size: int) -> None:
        """Enqueue a device-to-host copy of the first `batch_size` items of `buffer`."""
        host = buffer.host[:batch_size]
        call_driver(
            driver.cuMemcpyDtoHAsync, host.ctypes.data, buffer.device, host.nbytes, self._stream
        )

    def synchronize(self) -> None:
        """Block until all enqueued work is complete."""
        call_driver(driver.cuStreamSynchronize, self._stream)

    def create_event(self) -> Any:
        """Return a new event for `record_event`."""
        return self._create_resource(driver.cuEventCreate, 0, driver.cuEventDestroy)

    def record_event(self, event: Any) -> None:
        """Enqueue a timestamp, which the GPU stores in `event`."""
        call_driver(driver.cuEventRecord, event, self._stream)

    def get_elapsed_ms(self, events: list[Any]) -> list[float]:
        """Return the milliseconds between consecutive `events`. Call `synchronize` first."""
        return [call_driver(driver.cuEventElapsedTime, *pair) for pair in pairwise(events)]

    def launch_graph(self, enqueue: Callable[[], object]) -> None:
        """Launch the stream's CUDA graph. If it has none, capture one by calling `enqueue`."""
        if self._graph is None:
            self._graph = self._capture_graph(enqueue)
        call_driver(driver.cuGraphLaunch, self._graph, self._stream)

    def destroy_graph(self) -> None:
        """Destroy the captured CUDA graph, if there is one."""
        graph = self._graph
        self._graph = None
        if graph is not None:
            call_driver(driver.cuGraphExecDestroy, graph)

    def _capture_graph(self, enqueue: Callable[[], object]) -> Any:
        # Thread-local mode lets the application's other threads use CUDA during the capture.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with ExitStack() as cleanup:
            call_driver(driver.cuStreamBeginCapture, self._stream, mode)
            try:
                enqueue()
            finally:
                graph = call_driver(driver.cuStreamEndCapture, self._stream)
                cleanup.callback(call_driver, driver.cuGraphDestroy, graph)
            return call_driver(driver.cuGraphInstantiate, graph, 0)

    def _create_resource(
        self, create: Callable[[int], object], argument: int, destroy: Callable[[Any], object]
    ) -> Any:
        """Return the resource from `create(argument)`, and add `destroy` to the exit stack."""
        resource = call_driver(create, argument)
        self._exit_stack.callback(call_driver, destroy, resource)
        return resource
