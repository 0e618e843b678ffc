"""The `doctor` workflow: report which features this machine supports."""

import platform
from importlib.metadata import distributions
from importlib.util import find_spec

import msgspec

from dgdeploy import __version__
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_install_command
from dgdeploy.runtime.backends import BACKEND_REGISTRY
from dgdeploy.runtime.card import Builder
from dgdeploy.runtime.cuda.driver import find_gpu, get_gpu_unavailable_reason
from dgdeploy.runtime.system_info import count_usable_cores, get_cpu_name
from dgdeploy.runtime.trt.library import get_extra_name, load_library

_REPORTED_PACKAGES = (
    "torch",
    "timm",
    "onnx",
    "onnxruntime",
    "onnxruntime-gpu",
    "openvino",
    "cuda-bindings",
)


class DoctorResult(msgspec.Struct, frozen=True):
    """The machine's hardware, packages and available features."""

    dgdeploy: str
    python: str
    system: str
    cpu: str
    gpu: str | None
    packages: dict[str, str]
    missing: dict[str, str | None]
    """For each feature: why it is unavailable, with the fix, or None if it is available."""
    warnings: list[str]


def doctor() -> DoctorResult:
    """Inspect the hardware and the installed packages, without running a model.

    Returns:
        The versions, and for each unavailable feature the reason and the fix.
    """
    packages = {}
    for name in _REPORTED_PACKAGES:
        for distribution in distributions(name=name):
            packages[name] = distribution.version
    # These keys are part of the output of `doctor --json`.
    missing = {
        "train, export": _get_missing_package_reason("train,cpu", "torch", "timm", "onnxscript"),
        **{
            f"{name} back end": backend_class.get_unavailable_reason()
            for name, backend_class in reversed(BACKEND_REGISTRY.items())
        },
        "build": get_gpu_unavailable_reason(get_extra_name("tensorrt"))
        or _get_builder_unavailable_reason("tensorrt", packages),
        "build --rtx": _get_builder_unavailable_reason("tensorrt_rtx", packages),
        "HEIC photos": _get_missing_package_reason("heic", "pillow_heif"),
    }
    warnings = []
    if {"onnxruntime", "onnxruntime-gpu"} <= packages.keys():
        warnings.append(
            "onnxruntime and onnxruntime-gpu overwrite each other's files. "
            "Uninstall both, then install the cpu extra or the gpu one."
        )
    return DoctorResult(
        dgdeploy=__version__,
        python=platform.python_version(),
        system=f"{platform.system()} {platform.machine()}",
        cpu=f"{get_cpu_name()}, {count_usable_cores()} usable cores",
        gpu=_describe_gpu(),
        packages=packages,
        missing=missing,
        warnings=warnings,
    )


def _describe_gpu() -> str | None:
    if get_gpu_unavailable_reason("gpu"):
        return None
    gpu = find_gpu()
    major, minor = gpu.cuda_version
    return f"{gpu.name}, compute capability {gpu.compute_capability}, CUDA {major}.{minor} driver"


def _get_missing_package_reason(extra: str, *module_names: str) -> str | None:
    for module_name in module_names:
        if not find_spec(module_name):
            return f"{module_name} is not installed. Run: {format_install_command(extra)}"
    return None


def _get_builder_unavailable_reason(builder: Builder, packages: dict[str, str]) -> str | None:
    """Return why `builder` cannot build engines, or None if it can.

    This adds the library's version to `packages`, because JetPack's TensorRT has no pip metadata.
    """
    try:
        library = load_library(builder)
        packages[builder.replace("_", "-")] = library.version
        if not get_gpu_unavailable_reason(get_extra_name(builder)):
            library.check_driver(find_gpu())
    except DgdeployError as error:
        return str(error)
    return _get_missing_package_reason(get_extra_name(builder), "onnx")
