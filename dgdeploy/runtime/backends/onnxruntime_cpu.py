"""The `cpu` backend: ONNX Runtime's CPU execution provider."""

import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dgdeploy.array_types import ImageArray
from dgdeploy.errors import DgdeployError, ModelError
from dgdeploy.formatting import format_install_command
from dgdeploy.runtime.backends.base import Backend, Outputs, make_closed_error
from dgdeploy.runtime.card import EMBEDDING_NAME, INPUT_NAME, LOGITS_NAME, ModelCard, read_card
from dgdeploy.runtime.fork import ForkHandler, leak_object, register_fork_handler
from dgdeploy.runtime.system_info import get_cpu_name, get_thread_limit

# ONNX Runtime sends telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

CPU_PROVIDER = "CPUExecutionProvider"
_ERROR_LOG_SEVERITY = 3
_FP16_SCALES_RELEASE = (0, 6)  # of dgdeploy, for TensorRT's int8 file
_FP16_ROUNDING_RELEASE = (1, 30)  # of ONNX Runtime, whose fp16 QuantizeLinear truncated before


class CpuBackend(Backend, ForkHandler):
    """Runs every ONNX file that `export` writes."""

    name = "cpu"

    def __init__(self, path: Path, threads: int | None) -> None:
        import onnxruntime

        self.card = read_card(path)
        self.version = f"ONNX Runtime {onnxruntime.__version__}"
        self.device = get_cpu_name()
        _check_fp16_quantization(path, self.card, onnxruntime.__version__)
        # The TensorRT int8 scheme has no CPU kernels, so its weights are dequantized once, at load.
        disable_qdq_fusion = self.card.precision == "int8-trt"
        self._create_session = partial(
            open_session, path, providers=[CPU_PROVIDER], disable_qdq_fusion=disable_qdq_fusion
        )
        self._path = path
        self._file_signature = _get_file_signature(path)
        self._session = self._create_session(threads)
        self._single_thread_session: Any = self._session if threads == 1 else None
        self._session_lock = threading.Lock()
        self._threads = threads
        self._is_inherited = False
        register_fork_handler(self)

    @classmethod
    def get_unavailable_reason(cls) -> str | None:
        if find_spec("onnxruntime"):
            return None
        return f"ONNX Runtime is not installed. Run: {format_install_command('cpu')}"

    def infer(self, batch: ImageArray) -> Outputs:
        if self._is_inherited:
            with self._session_lock:
                if self._session and self._is_inherited:
                    self._session = self._reopen_session(self._threads)
                self._is_inherited = False
        return self._run_session(self._session, batch)

    def infer_throughput(self, batch: ImageArray) -> Outputs:
        with self._session_lock:
            if self._session and not self._single_thread_session:
                self._single_thread_session = self._reopen_session(1)
        return self._run_session(self._single_thread_session, batch)

    def resume_in_child(self) -> None:
        self._session_lock = threading.Lock()
        if self._threads != 1:  # the session has a thread pool, whose destructor joins its threads
            leak_object(self._session)
            self._is_inherited = True

    def _reopen_session(self, threads: int | None) -> Any:
        """Return a new session, or the current one if an update has replaced the file."""
        with suppress(OSError, DgdeployError):
            session = self._create_session(threads)
            if _get_file_signature(self._path) == self._file_signature:
                return session
        return self._session

    def close(self) -> None:
        with self._session_lock:
            self._session = None
            self._single_thread_session = None

    def _run_session(self, session: Any, batch: ImageArray) -> Outputs:
        self._check_batch(batch)
        if session is None:
            raise make_closed_error()
        return Outputs(*session.run([LOGITS_NAME, EMBEDDING_NAME], {self.card.input_name: batch}))


def _check_fp16_quantization(path: Path, card: ModelCard, runtime_version: str) -> None:
    """Raise `ModelError` if ONNX Runtime would give wrong logits for a TensorRT int8 file."""
    if (
        card.precision == "int8-trt"
        and _parse_release(card.provenance.dgdeploy) >= _FP16_SCALES_RELEASE
        and _parse_release(runtime_version) < _FP16_ROUNDING_RELEASE
    ):
        raise ModelError(
            f"ONNX Runtime {runtime_version} rounds the fp16 activations of {path.name} wrongly, "
            "so it needs 1.30 or later. On a CPU, use model.int8.onnx. For a GPU, build an engine "
            "with `dgdeploy build`."
        )


def _parse_release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _get_file_signature(path: Path) -> tuple[int, int, int]:
    """Return values that change when the file at `path` is modified or replaced."""
    file_status = path.stat()
    return file_status.st_ino, file_status.st_size, file_status.st_ctime_ns


def open_session(
    model: Path | bytes, threads: int | None, providers: list[Any], disable_qdq_fusion: bool = False
) -> Any:
    """Create an ONNX Runtime session that logs only errors and does not spin between calls.

    Args:
        model: An ONNX file or a serialized graph.
        threads: The number of intra-op threads. By default, the usable cores.
        providers: The execution providers, each optionally paired with its options.
        disable_qdq_fusion: Compute an int8 graph in float, keeping its quantization error.

    Raises:
        ModelError: ONNX Runtime cannot load `model`.
    """
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # Windows does not read the variable
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERROR_LOG_SEVERITY
    options.intra_op_num_threads = threads or get_thread_limit()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", str(int(disable_qdq_fusion)))
    try:
        return onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no base class
        name = model if isinstance(model, Path) else "the graph"
        raise ModelError(f"ONNX Runtime cannot load {name}: {error}") from error


def create_inference_function(
    graph: bytes, disable_qdq_fusion: bool = False
) -> Callable[[ImageArray], Outputs]:
    """Return the equivalent of `Backend.infer` for a serialized `graph` that has no card."""
    session = open_session(graph, None, [CPU_PROVIDER], disable_qdq_fusion)
    return lambda batch: Outputs(*session.run([LOGITS_NAME, EMBEDDING_NAME], {INPUT_NAME: batch}))
