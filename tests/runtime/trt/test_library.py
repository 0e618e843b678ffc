"""The commands that errors advise for a driver that is older than the installed packages."""

from types import SimpleNamespace

import pytest

from dgdeploy import DgdeployError
from dgdeploy.runtime.cuda.driver import Gpu
from dgdeploy.runtime.trt.library import TensorRTLibrary


def test_check_driver_pins_the_bindings_for_cuda_12(monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: ["cu13" in name])
    library = SimpleNamespace(builder="tensorrt", display_name="TensorRT 11.4")
    with pytest.raises(DgdeployError, match='pip install tensorrt-cu12 "cuda-bindings<13"'):
        TensorRTLibrary.check_driver(library, Gpu("GPU", "8.6", (12, 8), None))
