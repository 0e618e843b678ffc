"""The `openvino` backend: OpenVINO's CPU plugin."""

import os
import sys
import threading
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from dgdeploy.array_types import ImageArray
from dgdeploy.errors import DgdeployError, ModelError
from dgdeploy.formatting import format_install_command
from dgdeploy.runtime.backends.base import Backend, Outputs, make_closed_error
from dgdeploy.runtime.card import EMBEDDING_NAME, LOGITS_NAME, read_card
from dgdeploy.runtime.fork import ForkHandler, register_fork_handler
from dgdeploy.runtime.system_info import count_usable_cores, get_cpu_name, get_thread_limit

OPTIONS: dict[str, object] = {
    "PERFORMANCE_HINT": "LATENCY",
    # By default, OpenVINO computes in bf16 or fp16 if the CPU supports them.
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    "ENABLE_CPU_PINNING": False,  # pinned threads would compete with the application's threads
}


class OpenVinoBackend(Backend, ForkHandler):
    """Runs fp32 and CPU int8 files. Concurrent calls to `infer` are serialized."""

    name = "openvino"
    precisions = ("fp32", "int8")

    def __init__(self, path: Path, threads: int | None) -> None:
        self.card = read_card(path)
        if self.card.precision not in self.precisions:
            raise DgdeployError(
                f"{path.name} is for GPUs. On openvino, run model.int8.onnx or model.onnx."
            )
        openvino = import_openvino()
        self.version = f"OpenVINO {openvino.__version__.partition('-')[0]}"
        self.device = get_cpu_name()
        self._threads = threads or get_thread_limit()
        self._request: _Request | None = None
        self._throughput_model: Any = None
        self._idle_requests: SimpleQueue[_Request] = SimpleQueue()
        self._condition = threading.Condition(threading.Lock())
        self._active_request_count = 0
        try:
            self._core = _create_core()
            self._model = self._core.read_model(path)
            self._get_latency_request()
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise ModelError(f"OpenVINO cannot load {path}: {cause}") from error
        register_fork_handler(self)

    @classmethod
    def get_unavailable_reason(cls) -> str | None:
        if find_spec("openvino"):
            return None
        return f"OpenVINO is not installed. Run: {format_install_command('openvino')}"

    def infer(self, batch: ImageArray) -> Outputs:
        self._check_batch(batch)
        with self._condition:
            if self._model is None:
                raise make_closed_error()
            return self._get_latency_request().infer(batch)

    def infer_throughput(self, batch: ImageArray) -> Outputs:
        if len(batch) % self.throughput_batch_size:
            return self.infer(batch)
        self._check_batch(batch)
        with self._condition:
            if self._model is None:
                raise make_closed_error()
            if self._throughput_model is None:
                core_count = self._threads or count_usable_cores()
                options = {
                    "PERFORMANCE_HINT": "THROUGHPUT",
                    "INFERENCE_NUM_THREADS": core_count,
                    "NUM_STREAMS": str(core_count),
                }
                self._throughput_model = self._compile_model(self.throughput_batch_size, options)
            idle_requests = self._idle_requests
            request = (
                _Request(self._throughput_model) if idle_requests.empty() else idle_requests.get()
            )
            self._active_request_count += 1
        try:
            return request.infer(batch)
        finally:
            with self._condition:
                idle_requests.put(request)
                del request  # `prepare_fork` must find no other reference to it
                self._active_request_count -= 1
                self._condition.notify_all()

    def close(self) -> None:
        with self._condition:
            self._release_threads()
            self._model = None

    def prepare_fork(self) -> None:
        """Release OpenVINO's threads, on which a child would deadlock. Both processes recompile."""
        self._condition.acquire()
        self._release_threads()

    def resume_in_parent(self) -> None:
        self._condition.release()

    def resume_in_child(self) -> None:
        self._condition = threading.Condition(threading.Lock())

    def _release_threads(self) -> None:
        """Destroy the compiled models and the core, which own the threads. Needs `_condition`."""
        self._condition.wait_for(lambda: self._active_request_count == 0)
        while not self._idle_requests.empty():
            self._idle_requests.get()
        self._request = None
        self._throughput_model = None
        self._core = None

    def _get_latency_request(self) -> "_Request":
        if self._request is None:
            self._request = _Request(
                self._compile_model(1, {"INFERENCE_NUM_THREADS": self._threads})
            )
        return self._request

    def _compile_model(self, batch_size: int, options: Mapping[str, object]) -> Any:
        """Compile the model for a static `batch_size`, which selects faster kernels."""
        self._model.reshape([batch_size, *(self.card.input_shape or (-1, -1, 3))])
        if self._core is None:
            self._core = _create_core()
        return self._core.compile_model(self._model, "CPU", {**OPTIONS, **options})


class _Request:
    """An inference request, with views of its buffers. Static output shapes keep theirs valid."""

    # OpenVINO's bindings deadlock if two threads create a process's first tensor views at once.
    _view_lock = threading.Lock()

    def __init__(self, compiled_model: Any) -> None:
        self._request = compiled_model.create_infer_request()
        with self._view_lock:
            self._input = self._request.get_input_tensor()
            self._images = self._input.data
            self._logits = self._request.get_tensor(LOGITS_NAME).data
            self._embedding = self._request.get_tensor(EMBEDDING_NAME).data

    def infer(self, batch: ImageArray) -> Outputs:
        if self._images.shape[1:] != batch.shape[1:]:  # a frame file that takes any size
            self._input.shape = [1, *batch.shape[1:]]
            self._images = self._input.data
        logits = np.empty((len(batch), self._logits.shape[1]), self._logits.dtype)
        embedding = np.empty((len(batch), self._embedding.shape[1]), self._embedding.dtype)
        chunk_size = len(self._images)
        for start in range(0, len(batch), chunk_size):
            chunk = slice(start, start + chunk_size)
            self._images[...] = batch[chunk]
            self._request.infer(share_outputs=True)
            logits[chunk] = self._logits
            embedding[chunk] = self._embedding
        return Outputs(logits, embedding)


def _create_core() -> Any:
    core = import_openvino().Core()
    # TBB's workers then end with the last core. A forked child that inherits them aborts at exit.
    core.set_property({"FORCE_TBB_TERMINATE": True})
    return core


def import_openvino() -> Any:
    """Import OpenVINO without its telemetry package, which would send usage data."""
    # If the application imported the package, it reads this variable before each message. Its
    # `opt_out` function would rewrite the user's consent file and report that.
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    should_hide_telemetry = "openvino_telemetry" not in sys.modules
    if should_hide_telemetry:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        if should_hide_telemetry:
            del sys.modules["openvino_telemetry"]
