import subprocess
import sys
from pathlib import Path

import pytest

from dgdeploy import Classifier, DgdeployError
from dgdeploy.runtime.backends import BACKEND_REGISTRY
from dgdeploy.runtime.backends.openvino import import_openvino
from tests.helpers.graphs import write_model

pytestmark = pytest.mark.skipif(
    bool(BACKEND_REGISTRY["openvino"].get_unavailable_reason()), reason="needs OpenVINO"
)


@pytest.mark.parametrize(
    ("verified_backends", "expected"), [(("openvino", "cpu"), "openvino"), (("cpu",), "cpu")]
)
def test_openvino_is_default_only_if_verified(verified_backends, expected):
    assert (
        Classifier(write_model(Path("model.onnx"), backends=verified_backends)).backend == expected
    )


def test_openvino_rejects_fp16_file():
    with pytest.raises(DgdeployError, match="is for GPUs"):
        Classifier(write_model(Path("model.onnx"), precision="fp16"), "openvino")


def test_openvino_telemetry_is_not_imported():
    """A fake telemetry package is first on the path, and exits the process if it is imported."""
    write_model(Path("model.onnx"))
    Path("openvino_telemetry.py").write_text("raise SystemExit(7)")
    script = "import dgdeploy; dgdeploy.Classifier('model.onnx', 'openvino')"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    assert subprocess.run([sys.executable, "-c", "import openvino"]).returncode == 7


def test_openvino_telemetry_is_disabled_if_already_imported(monkeypatch):
    import_openvino()  # without its telemetry package, so that this test sends nothing
    telemetry = pytest.importorskip("openvino_telemetry")
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT", raising=False)
    Classifier(write_model(Path("model.onnx")), "openvino")
    assert telemetry.Telemetry.opted_out_by_env()


def test_default_backend_excludes_unverified_backends(monkeypatch):
    monkeypatch.setattr(
        BACKEND_REGISTRY["openvino"], "get_unavailable_reason", lambda: "not installed"
    )
    path = write_model(Path("model.onnx"), backends=("openvino",))
    with pytest.raises(DgdeployError, match="verified only on openvino"):
        Classifier(path)
    assert Classifier(path, "cpu").backend == "cpu"


CONCURRENT_FIRST_CALL_SCRIPT = """
import sys, threading, numpy, dgdeploy
from concurrent.futures import ThreadPoolExecutor

sys.setswitchinterval(1e-6)
models = [dgdeploy.Classifier("model.onnx", "openvino") for _ in range(8)]
barrier = threading.Barrier(8)
batch = numpy.zeros((1, models[0].card.pixels.height, models[0].card.pixels.width, 3), "uint8")

def infer_after_barrier(model):
    barrier.wait()
    return model.backend_instance.infer(batch)

with ThreadPoolExecutor(8) as pool:
    print(len(list(pool.map(infer_after_barrier, models))))
"""


def test_openvino_allows_concurrent_first_calls():
    write_model(Path("model.onnx"))
    assert (
        subprocess.check_output(
            [sys.executable, "-c", CONCURRENT_FIRST_CALL_SCRIPT], timeout=60
        ).strip()
        == b"8"
    )
