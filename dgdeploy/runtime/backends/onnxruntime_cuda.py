"""The `cuda` backend: ONNX Runtime's CUDA execution provider."""

import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from dgdeploy.array_types import ImageArray
from dgdeploy.errors import DgdeployError, ModelError
from dgdeploy.formatting import format_install_command
from dgdeploy.runtime.backends.base import Backend, Outputs, make_closed_error
from dgdeploy.runtime.backends.onnxruntime_cpu import open_session
from dgdeploy.runtime.card import EMBEDDING_NAME, LOGITS_NAME, read_card
from dgdeploy.runtime.cuda.driver import find_gpu, get_gpu_unavailable_reason
from dgdeploy.runtime.fork import ForkHandler, leak_object, register_fork_handler

_PROVIDER = "CUDAExecutionProvider"
_PROVIDER_OPTIONS = {
    "use_tf32": "0",  # TF32 has a 10-bit mantissa, and an fp32 file must compute in fp32
    "cudnn_conv_algo_search": "HEURISTIC",  # the default times every kernel at each new batch size
}


class CudaBackend(Backend, ForkHandler):
    """Runs fp32 and fp16 files. ONNX Runtime has no int8 convolutions on CUDA."""

    name = "cuda"
    precisions = ("fp32", "fp16")
    on_gpu = True
    batch_size = 8

    def __init__(self, path: Path, threads: int | None) -> None:
        import onnxruntime

        self.card = read_card(path)
        if self.card.precision not in self.precisions:
            raise DgdeployError(
                f"The cuda backend runs fp32 and fp16 files, and {path.name} is int8. "
                "For int8 on a GPU, run `dgdeploy build model.int8-trt.onnx`."
            )
        if self.card.input_shape is None:  # frames of different sizes cannot form a batch
            self.batch_size = 1
        self.version = f"ONNX Runtime {onnxruntime.__version__}"
        self._gpu = find_gpu()
        self._gpu.check_process()
        self.device = self._gpu.name
        with redirect_stdout(sys.stderr):  # it prints the libraries that it cannot find
            onnxruntime.preload_dlls()
        self._session = open_session(path, threads, [(_PROVIDER, _PROVIDER_OPTIONS)])
        if _PROVIDER not in self._session.get_providers():
            raise DgdeployError(
                "ONNX Runtime cannot start CUDA, and would run on the CPU. It needs CUDA's and "
                "cuDNN's libraries, and a driver that supports them. "
                f"Run: {format_install_command('gpu')}"
            )
        register_fork_handler(self)

    @classmethod
    def get_unavailable_reason(cls) -> str | None:
        if reason := get_gpu_unavailable_reason("gpu"):
            return reason
        if not find_spec("onnxruntime"):
            return f"ONNX Runtime is not installed. Run: {format_install_command('gpu')}"
        import onnxruntime

        if _PROVIDER in onnxruntime.get_available_providers():
            return None
        return (
            "The installed ONNX Runtime is for CPUs only. "
            f"Run: pip uninstall onnxruntime onnxruntime-gpu && {format_install_command('gpu')}"
        )

    def infer(self, batch: ImageArray) -> Outputs:
        self._check_batch(batch)
        self._gpu.check_process()
        session = self._session
        if session is None:
            raise make_closed_error()
        try:
            # Each call has its own binding, so threads share nothing. The GPU memory behind it
            # comes from the session's arena, and is reused.
            binding = session.io_binding()
            binding.bind_cpu_input(self.card.input_name, np.ascontiguousarray(batch))
            binding.bind_output(LOGITS_NAME)
            binding.bind_output(EMBEDDING_NAME)
            session.run_with_iobinding(binding)
            return Outputs(*binding.copy_outputs_to_cpu())
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise ModelError(f"ONNX Runtime failed on {self.device}: {error}") from error

    def resume_in_child(self) -> None:
        leak_object(self._session)  # its destructor calls CUDA

    def close(self) -> None:
        self._session = None
