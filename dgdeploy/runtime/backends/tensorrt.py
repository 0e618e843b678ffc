"""The `tensorrt` backend: a TensorRT engine on the GPU, without torch or ONNX Runtime."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from dgdeploy.array_types import ImageArray
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.backends.base import Backend, Outputs, make_closed_error
from dgdeploy.runtime.card import EngineMetadata, read_engine
from dgdeploy.runtime.cuda.device_frame import CudaArray, describe_device_frame
from dgdeploy.runtime.cuda.driver import Gpu, find_gpu, get_gpu_unavailable_reason
from dgdeploy.runtime.fork import leak_object
from dgdeploy.runtime.image_decode import Channels
from dgdeploy.runtime.trt.library import (
    DISPLAY_NAMES,
    TensorRTLibrary,
    get_extra_name,
    get_library_unavailable_reason,
    load_library,
)

STAGES = ("copy_in", "compute", "copy_out")


class TensorRTBackend(Backend):
    """Runs an engine. Concurrent calls are serialized, and a batch above `max_batch` is split."""

    name = "tensorrt"
    suffix = ".plan"
    on_gpu = True

    def __init__(self, path: Path, threads: int | None, cuda_graphs: bool = False) -> None:
        from dgdeploy.runtime.trt.executor import EngineExecutor  # it imports CUDA's bindings

        serialized_engine, metadata = read_engine(path)
        self._gpu = find_gpu()
        library = _load_compatible_library(path, metadata, self._gpu)
        self.card = metadata.card
        self.version = library.display_name
        self.device = self._gpu.name
        self.batch_size = metadata.max_batch
        self._lock = threading.Lock()
        with self._gpu.activate_context(), ExitStack() as exit_stack:
            self._executor = EngineExecutor(
                serialized_engine, metadata, library, cuda_graphs, exit_stack
            )
            # The finalizer also runs at garbage collection and at interpreter exit.
            self._finalizer = weakref.finalize(
                self, _free_resources, self._gpu, self._lock, exit_stack.pop_all()
            )

    @classmethod
    def get_unavailable_reason(cls) -> str | None:
        if reason := get_gpu_unavailable_reason(get_extra_name("tensorrt")):
            return reason
        if get_library_unavailable_reason("tensorrt_rtx") is None:
            return None
        return get_library_unavailable_reason("tensorrt")

    def infer(self, batch: ImageArray) -> Outputs:
        chunks = self._split_batch(batch)
        with self._acquire_executor():
            outputs = [self._executor.infer(chunk) for chunk in chunks]
        return Outputs(
            logits=np.concatenate([output.logits for output in outputs]),
            embedding=np.concatenate([output.embedding for output in outputs]),
        )

    def infer_cuda_array(self, array: CudaArray, channels: Channels) -> Outputs:
        frame = describe_device_frame(array, self.card, channels)
        with self._acquire_executor():
            return self._executor.infer_device_frame(frame)

    def time_stages(self, batch: ImageArray) -> dict[str, float]:
        """Run inference on `batch`, and return the GPU time of each of `STAGES` in milliseconds."""
        total_times_ms = np.zeros(len(STAGES))
        chunks = self._split_batch(batch)
        with self._acquire_executor():
            for chunk in chunks:
                self._executor.infer(chunk, timed=True)
                total_times_ms += self._executor.get_stage_times_ms()
        return dict(zip(STAGES, total_times_ms.tolist(), strict=True))

    def close(self) -> None:
        self._finalizer()

    def _split_batch(self, batch: ImageArray) -> list[ImageArray]:
        """Validate `batch`, and return it in chunks of at most `batch_size` images."""
        self._check_batch(batch)
        chunk_size = self.batch_size
        return [batch[start : start + chunk_size] for start in range(0, len(batch), chunk_size)]

    @contextmanager
    def _acquire_executor(self) -> Iterator[None]:
        """Lock the executor, and activate the CUDA context."""
        self._gpu.check_process()
        with self._lock:
            if not self._finalizer.alive:
                raise make_closed_error()
            with self._gpu.activate_context():
                yield


def _free_resources(gpu: Gpu, lock: threading.Lock, exit_stack: ExitStack) -> None:
    if gpu.process_id != os.getpid():  # the resources belong to the parent process
        leak_object(exit_stack)
        return
    with lock, gpu.activate_context():
        exit_stack.close()


def _load_compatible_library(path: Path, metadata: EngineMetadata, gpu: Gpu) -> TensorRTLibrary:
    """Load the library that built the engine. TensorRT may crash on an incompatible engine."""
    build_description = (
        f"{path} was built with {DISPLAY_NAMES[metadata.builder]} {metadata.builder_version}"
    )
    if reason := get_library_unavailable_reason(metadata.builder):
        raise DgdeployError(f"{build_description}. {reason}")
    library = load_library(metadata.builder)
    if library.version != metadata.builder_version:
        raise DgdeployError(
            f"{build_description}, and this machine has {library.display_name}. "
            f"{metadata.rebuild_hint}"
        )
    if metadata.compute_capability not in (None, gpu.compute_capability):
        raise DgdeployError(
            f"{path} was built for {metadata.gpu} (compute capability "
            f"{metadata.compute_capability}), and this machine has {gpu.name} "
            f"({gpu.compute_capability}). {metadata.rebuild_hint}"
        )
    library.check_driver(gpu)
    return library
