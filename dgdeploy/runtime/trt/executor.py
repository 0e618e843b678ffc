"""A deserialized TensorRT engine, with its execution context, stream and buffers."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from dgdeploy.array_types import ImageArray
from dgdeploy.runtime.backends.base import Outputs
from dgdeploy.runtime.card import (
    EMBEDDING_NAME,
    LOGITS_NAME,
    PROBABILITIES_NAME,
    EngineMetadata,
    ModelCard,
)
from dgdeploy.runtime.cuda.device_frame import DeviceFrame
from dgdeploy.runtime.cuda.stream import Buffer, Stream
from dgdeploy.runtime.trt.library import TensorRTLibrary

_EVENT_COUNT = 4  # the boundaries of the input copy, the computation and the output copy


class EngineExecutor:
    """Executes an engine. Each method needs an active CUDA context, and none is thread-safe.

    Args:
        serialized_engine: The content of a `.plan` file.
        metadata: The content of its `.plan.json` file.
        library: The library that built the engine.
        cuda_graphs: Whether to launch the engine's kernels as one CUDA graph.
        exit_stack: Frees all resources when it closes, also if this constructor raises.
    """

    def __init__(
        self,
        serialized_engine: bytes,
        metadata: EngineMetadata,
        library: TensorRTLibrary,
        cuda_graphs: bool,
        exit_stack: ExitStack,
    ) -> None:
        card = metadata.card
        self._check_result = library.check_result
        self._stream = Stream(exit_stack)
        exit_stack.callback(self._release_objects)
        self._runtime = library.create_with_logger(library.trt.Runtime)
        self._engine = self._check_result(
            self._runtime.deserialize_cuda_engine(serialized_engine),
            "deserialize the engine",
            metadata.rebuild_hint,
        )
        is_rtx = metadata.builder == "tensorrt_rtx"
        self._context_arguments = []
        if is_rtx:
            self._context_arguments.append(self._create_rtx_config(library.trt, card, cuda_graphs))
        self._context = self._check_result(
            self._engine.create_execution_context(*self._context_arguments),
            "create an execution context",
        )
        self._uses_stream_capture = cuda_graphs and not is_rtx  # TensorRT-RTX captures by itself
        self._last_shape: tuple[int, ...] | None = None

        self._input_name = card.input_name
        # The input buffer is flat, because a frame may have any size.
        input_size = metadata.max_batch * math.prod(card.max_input_shape)
        self._input = self._bind_buffer(card.input_name, (input_size,), np.uint8)
        self._outputs = [
            self._bind_output(name, metadata.max_batch) for name in (LOGITS_NAME, EMBEDDING_NAME)
        ]
        if card.frame:  # every output needs an address, even if it is not read
            self._bind_output(PROBABILITIES_NAME, metadata.max_batch)
        self._events = [self._stream.create_event() for _ in range(_EVENT_COUNT)]
        exit_stack.callback(self._stream.destroy_graph)

    def infer(self, batch: ImageArray, timed: bool = False) -> Outputs:
        """Run inference on `batch`, which has at most `max_batch` images.

        With `timed`, the call records the events that `get_stage_times_ms` reads.
        """
        self._input.host[: batch.size].reshape(batch.shape)[:] = batch
        copy_input = partial(self._stream.copy_to_device, self._input, batch.size)
        return self._execute_engine(batch.shape, copy_input, timed)

    def infer_device_frame(self, frame: DeviceFrame) -> Outputs:
        """Run inference on `frame`, without a copy through the host."""
        frame.wait_until_readable()
        copy_input = partial(self._stream.copy_device_frame, self._input, frame)
        return self._execute_engine((1, *frame.shape), copy_input, timed=False)

    def _execute_engine(
        self, shape: tuple[int, ...], copy_input: Callable[[], None], timed: bool
    ) -> Outputs:
        stream = self._stream
        batch_size = shape[0]
        is_same_shape = shape == self._last_shape
        if not is_same_shape:
            stream.destroy_graph()  # a graph stores the context's state, which is about to change
            self._last_shape = None
            self._check_result(
                self._context.set_input_shape(self._input_name, shape),
                f"set the input shape to {shape}",
            )

        def record_event(event_index: int) -> None:
            if timed:
                stream.record_event(self._events[event_index])

        try:
            record_event(0)
            copy_input()
            record_event(1)
            # The first run with a new shape does initialization that a graph must not capture.
            if self._uses_stream_capture and is_same_shape:
                stream.launch_graph(self._enqueue_inference)
            else:
                self._enqueue_inference()
            record_event(2)
            for output in self._outputs:
                stream.copy_to_host(output, batch_size)
            record_event(3)
        finally:
            stream.synchronize()  # also after a failure, because the next call reuses the buffers
        self._last_shape = shape
        logits, embedding = self._outputs
        return Outputs(logits.host[:batch_size].copy(), embedding.host[:batch_size].copy())

    def get_stage_times_ms(self) -> list[float]:
        """Return the last timed call's GPU time for the input copy, computation and output copy."""
        return self._stream.get_elapsed_ms(self._events)

    def _enqueue_inference(self) -> None:
        is_enqueued = self._context.execute_async_v3(self._stream.handle)
        self._check_result(is_enqueued, "execute the engine")

    def _bind_output(self, name: str, max_batch_size: int) -> Buffer:
        _, *item_shape = self._engine.get_tensor_shape(name)
        return self._bind_buffer(name, (max_batch_size, *item_shape), np.float32)

    def _bind_buffer(self, name: str, shape: tuple[int, ...], dtype: type[np.generic]) -> Buffer:
        buffer = self._stream.allocate_buffer(shape, dtype)
        is_bound = self._context.set_tensor_address(name, int(buffer.device))
        self._check_result(is_bound, f"bind the tensor '{name}'")
        return buffer

    def _create_rtx_config(self, trt: Any, card: ModelCard, cuda_graphs: bool) -> Any:
        config = self._check_result(self._engine.create_runtime_config(), "create a runtime config")
        # The default strategy replaces kernels as they compile, which changes outputs and latency.
        # EAGER compiles at each new shape, which would stall on each new frame size.
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = (
            strategies.EAGER if card.input_shape else strategies.NONE
        )
        if cuda_graphs:
            config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        else:
            config.cuda_graph_strategy = trt.CudaGraphStrategy.DISABLED
        return config

    def _release_objects(self) -> None:
        """Release each TensorRT object before the object that created it."""
        self._context = None
        self._context_arguments = []
        self._engine = None
        self._runtime = None
