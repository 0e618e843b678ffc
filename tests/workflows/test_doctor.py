import json
import re
import sys

import pytest

from dgdeploy import workflows
from tests.helpers.fake_gpu import fake_gpu, no_gpu


def test_doctor_reports_features_and_install_commands(dgdeploy, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with fake_gpu():
        report = json.loads(dgdeploy("doctor", "--json").out)
    assert report["gpu"] == "Fake GPU, compute capability 8.6, CUDA 13.0 driver"
    assert report["packages"]["tensorrt"] == "10.3.0"
    assert [report["missing"][task] for task in ("tensorrt back end", "build")] == [None, None]
    assert report["missing"]["train, export"].endswith('pip install "dgdeploy[train,cpu]"')
    with no_gpu():
        code, out, _ = dgdeploy("doctor")
    assert code == 0
    assert re.search(r"cpu back ?end +yes\n", out)
    assert re.search(r"tensorrt back ?end +no +No NVIDIA GPU", out)


def test_doctor_recommends_system_tensorrt_on_jetson(monkeypatch):
    monkeypatch.setattr("dgdeploy.runtime.trt.library.is_jetson", lambda: True)
    with fake_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt", None)
        patch.setitem(sys.modules, "tensorrt_rtx", None)
        missing = workflows.doctor().missing
    assert "--system-site-packages" in missing["build"]
    assert missing["tensorrt back end"] == missing["build"]
