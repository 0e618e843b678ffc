"""The backend registry, and the selection of a backend for a model file."""

from pathlib import Path

from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_suggestion
from dgdeploy.runtime.backends.base import Backend
from dgdeploy.runtime.backends.onnxruntime_cpu import CpuBackend
from dgdeploy.runtime.backends.onnxruntime_cuda import CudaBackend
from dgdeploy.runtime.backends.openvino import OpenVinoBackend
from dgdeploy.runtime.backends.tensorrt import TensorRTBackend
from dgdeploy.runtime.card import Precision, read_card

# Fastest first. The default backend is the first that is eligible for the file.
BACKEND_REGISTRY: dict[str, type[Backend]] = {
    "tensorrt": TensorRTBackend,
    "cuda": CudaBackend,
    "openvino": OpenVinoBackend,
    "cpu": CpuBackend,
}


def list_installed_backends(suffix: str, precision: Precision = "fp32") -> list[str]:
    """Return the available backends for a file with `suffix` and `precision`, fastest first."""
    return [
        name
        for name, backend_class in BACKEND_REGISTRY.items()
        if backend_class.suffix == suffix
        and precision in backend_class.precisions
        and not backend_class.get_unavailable_reason()
    ]


def open_backend(
    path: Path, name: str | None = None, threads: int | None = None, *, cuda_graphs: bool = False
) -> Backend:
    """Open a model file.

    Args:
        path: An ONNX file or a TensorRT engine.
        name: The backend's name. By default, the fastest available one that the card lists.
        threads: The number of CPU threads for inference. By default, the usable cores.
        cuda_graphs: Whether to launch a TensorRT engine as a CUDA graph.

    Raises:
        DgdeployError: An argument is invalid, or the backend is unavailable or rejects the file.
    """
    if not path.is_file():
        raise DgdeployError(f"There is no model file at {path}.")
    if threads is not None and threads < 1:
        raise DgdeployError(f"threads must be at least 1, got {threads}.")
    name = name or _select_default_backend(path)
    if name not in BACKEND_REGISTRY:
        suggestion = format_suggestion(name, BACKEND_REGISTRY)
        raise DgdeployError(f"There is no backend '{name}'. {suggestion}")
    backend_class = BACKEND_REGISTRY[name]
    if path.suffix != backend_class.suffix:
        message = f"The {name} backend runs {backend_class.suffix} files, not {path.name}."
        if backend_class is TensorRTBackend:
            message += " Build an engine with `dgdeploy build`."
        raise DgdeployError(message)
    if cuda_graphs and backend_class is not TensorRTBackend:
        raise DgdeployError(f"CUDA graphs are for TensorRT engines, and {path.name} is not one.")
    if reason := backend_class.get_unavailable_reason():
        raise DgdeployError(f"The {name} backend cannot run here. {reason}")
    if cuda_graphs:
        return TensorRTBackend(path, threads, cuda_graphs=True)
    return backend_class(path, threads)


def _select_default_backend(path: Path) -> str:
    """Return the fastest available backend that the card lists, or else the most general one."""
    candidate_names = [
        name
        for name, backend_class in BACKEND_REGISTRY.items()
        if backend_class.suffix == path.suffix
    ]
    if not candidate_names:
        suffixes = " or ".join(
            sorted({backend_class.suffix for backend_class in BACKEND_REGISTRY.values()})
        )
        raise DgdeployError(f"{path} is not a model file: its name should end in {suffixes}.")
    verified_names = read_card(path).backends if len(candidate_names) > 1 else ()
    for name in candidate_names:
        if name in verified_names and not BACKEND_REGISTRY[name].get_unavailable_reason():
            return name
    fallback_name = candidate_names[-1]
    if verified_names and fallback_name not in verified_names:
        raise DgdeployError(
            f"{path} was verified only on {', '.join(verified_names)}, which this machine "
            f"cannot run. See `dgdeploy doctor`, or set backend='{fallback_name}' to run it "
            "unverified."
        )
    return fallback_name
