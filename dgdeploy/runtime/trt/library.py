"""Loading of TensorRT or TensorRT-RTX, for the engine builder and the backend."""

import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_install_command
from dgdeploy.runtime.card import Builder
from dgdeploy.runtime.cuda.driver import Gpu
from dgdeploy.runtime.system_info import is_jetson

T = TypeVar("T")

DISPLAY_NAMES: dict[Builder, str] = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
_MIN_TENSORRT_VERSION = (10, 3)  # the first release whose strongly typed networks accept our graphs
_MAX_LOGGED_ERROR_COUNT = 3
_NEWER_CUDA_MAJOR_COUNT = 3  # how many major versions above the driver's `check_driver` looks for


class TensorRTLibrary:
    """An imported TensorRT package and its logger, of which it accepts one per process."""

    def __init__(self, builder: Builder) -> None:
        trt: Any = import_module(builder)
        errors: deque[str] = deque(maxlen=_MAX_LOGGED_ERROR_COUNT)

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message)

        self.builder = builder
        self.trt = trt
        self.version: str = trt.__version__
        self.display_name = f"{DISPLAY_NAMES[builder]} {self.version}"
        self.logger = Logger()
        self._errors = errors

    def create_with_logger(self, object_class: Callable[[Any], T]) -> T:
        """Construct a `trt.Builder` or a `trt.Runtime` with the library's logger."""
        instance = None
        with suppress(TypeError):  # the bindings raise this if the constructor fails
            instance = object_class(self.logger)
        return self.check_result(instance, "start", "Run `dgdeploy doctor` to check the driver.")

    def check_result(self, result: T | None, task: str, fix: str = "") -> T:
        """Return `result`, unless it is None or False, which is how TensorRT reports a failure.

        Args:
            result: The return value of a TensorRT call.
            task: The operation, as a verb phrase that follows "could not".
            fix: A sentence to end the error message with.

        Raises:
            DgdeployError: The call failed. The message includes the errors that TensorRT logged.
        """
        if result is None or result is False:
            reasons = "".join(f" {message.strip().rstrip('.')}." for message in self._errors)
            self._errors.clear()
            raise DgdeployError(f"{self.display_name} could not {task}.{reasons} {fix}".rstrip())
        self._errors.clear()
        return result

    def check_driver(self, gpu: Gpu) -> None:
        """Raise `DgdeployError` if the installed wheel needs a newer CUDA than `gpu` supports.

        pip selects the wheel for the newest CUDA version, which crashes on an older driver.
        """
        from importlib.metadata import distributions

        major, minor = gpu.cuda_version
        for wheel_major in range(major + 1, major + 1 + _NEWER_CUDA_MAJOR_COUNT):
            if any(distributions(name=f"{self.builder}_cu{wheel_major}_bindings")):
                package = self.builder.replace("_", "-")
                raise DgdeployError(
                    f"This {self.display_name} is for CUDA {wheel_major}, and the driver supports "
                    f"up to CUDA {major}.{minor}. Update the driver, or uninstall every "
                    f"{package} package and "
                    f'run: pip install {package}-cu{major} "cuda-bindings<{max(major + 1, 13)}"'
                )


def get_extra_name(builder: Builder) -> str:
    """Return the extra that installs `builder` and its dependencies on this machine."""
    if builder == "tensorrt_rtx":
        return "rtx"
    return "jetson" if is_jetson() else "tensorrt"


def get_library_unavailable_reason(builder: Builder) -> str | None:
    """Return a message that says how to install `builder`, or None if it is installed."""
    if find_spec(builder):
        return None
    if get_extra_name(builder) == "jetson":
        return (
            "This environment cannot see JetPack's TensorRT. Install the nvidia-jetpack package, "
            "and make the environment with `python3 -m venv --system-site-packages`."
        )
    command = format_install_command(get_extra_name(builder))
    return f"{DISPLAY_NAMES[builder]} is not installed. Run: {command}"


@cache
def load_library(builder: Builder) -> TensorRTLibrary:
    """Import `builder`. Raise `DgdeployError` if it is missing, fails to load or is too old."""
    if reason := get_library_unavailable_reason(builder):
        raise DgdeployError(reason)
    try:
        library = TensorRTLibrary(builder)
    except (ImportError, OSError) as error:
        raise DgdeployError(
            f"{DISPLAY_NAMES[builder]} does not load: {error}. Reinstall it."
        ) from error
    release = tuple(map(int, re.findall(r"\d+", library.version)[:2]))
    if builder == "tensorrt" and release < _MIN_TENSORRT_VERSION:
        raise DgdeployError(
            f"{library.display_name} is too old. Install 10.3 or later; on a Jetson, "
            "JetPack 6.1 or later."
        )
    return library
