"""Building TensorRT engines, and validating an engine before it is deserialized."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from dgdeploy import Classifier, DgdeployError, workflows
from dgdeploy.export import trt_progress
from dgdeploy.export.onnx_utils import save_model
from dgdeploy.export.trt_compatibility import find_unsupported_quantization, redirect_input_to_cast
from dgdeploy.quantization.accuracy_control import AccuracyAwareQuantizer
from dgdeploy.quantization.calibration import collect_activation_statistics
from dgdeploy.quantization.fp16 import to_fp16
from dgdeploy.quantization.qdq import CPU_SCHEME, TENSORRT_SCHEME, find_layers, quantize_model
from dgdeploy.runtime.backends import open_backend
from dgdeploy.runtime.card import CARD_FORMAT_VERSION, read_card, read_engine
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.utils.filesystem import compute_file_sha256
from tests.helpers.fake_gpu import fake_cuda_provider, fake_gpu, no_gpu
from tests.helpers.graphs import make_frames, make_graph, make_tiny_graph, write_model
from tests.helpers.paths import REPOSITORY_ROOT, STORED_DIRECTORY


def quantize_graph(graph, batches, scheme=CPU_SCHEME):
    ranges = collect_activation_statistics(graph, batches).compute_ranges()
    return quantize_model(graph, scheme, ranges, find_layers(graph))


@pytest.fixture
def gpu():
    with fake_gpu() as fake:
        yield fake


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.onnx")


@pytest.fixture
def engine_path(gpu, model):
    return workflows.build(model).path


def edit_engine_metadata(engine_path, **changes):
    metadata_path = Path(f"{engine_path}.json")
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | changes))


@pytest.mark.parametrize("backbone", ["test_resnet", "mobilenetv3_small_050", "test_vit"])
def test_real_builder_accepts_every_backbone_family_and_precision(backbone, model):
    pytest.importorskip("tensorrt_rtx")
    import torch
    from msgspec.structs import replace

    from dgdeploy.export.onnx_export import InferenceModel, export_to_onnx
    from dgdeploy.training.models.backbones import create_backbone, get_feature_width

    torch.manual_seed(0)
    preprocess_config = PreprocessConfig(height=32, width=48)
    network = create_backbone(backbone, (32, 48), False)
    head = torch.randn(3, get_feature_width(network)), torch.zeros(3)
    mean = std = torch.full((3, 1, 1), 0.5)
    fp32_graph = export_to_onnx(
        InferenceModel(network, mean, std, head, preprocess_config.width), preprocess_config
    )
    batches = np.random.default_rng(0).integers(0, 256, (2, 1, 32, 48, 3), np.uint8)
    quantizer = AccuracyAwareQuantizer(fp32_graph, batches, batches, temperature=1, tolerance=0.99)
    graphs = {
        "fp32": fp32_graph,
        "fp16": to_fp16(fp32_graph, batches),
        "int8-trt": quantizer.build_quantized_model(TENSORRT_SCHEME)[0],
    }
    assert "QuantizeLinear" in {node.op_type for node in graphs["int8-trt"].graph.node}
    for precision, graph in graphs.items():
        save_model(
            graph, replace(read_card(model), pixels=preprocess_config, precision=precision), model
        )
        with no_gpu():
            result = workflows.build(model, rtx=True)
        content, card = read_engine(result.path)
        assert content[1:4] == b"trt"  # a plain engine, with no dgdeploy header
        assert (card.card.precision, card.verdict) == (precision, "unverified")
        assert (card.onnx_sha256, card.compute_capability) == (compute_file_sha256(model), None)


def test_build_is_strongly_typed_and_applies_limits(dgdeploy, gpu, model):
    assert dgdeploy("build", model, "--max-batch", 5, "--workspace", 64).code == 0
    assert gpu.build.strongly_typed
    assert not gpu.build.tf32
    assert (gpu.build.batches, gpu.build.workspace) == ([1, 1, 5], 64 * 2**20)
    _, card = read_engine(model.with_suffix(".plan"))
    assert (card.max_batch, card.gpu, card.compute_capability) == (5, "Fake GPU", "8.6")


@pytest.mark.parametrize(
    "arguments",
    [("--max-batch", 0), ("--max-batch", 10**10), ("--workspace", 0), ("--out", "model.onnx")],
)
def test_build_rejects_invalid_options(dgdeploy, gpu, model, arguments):
    original_hash = compute_file_sha256(model)
    assert dgdeploy("build", model, *arguments).code == 2
    assert (compute_file_sha256(model), gpu.calls) == (original_hash, {})


def test_timing_cache_is_reused_and_replaced_if_corrupt(gpu, model, tmp_path):
    workflows.build(model)
    assert gpu.build.timings == b""
    (cache_path,) = (tmp_path / "cache/tensorrt").iterdir()
    assert cache_path.name == "10.3.0-Fake-GPU.timings"
    stored_timings = cache_path.read_bytes()
    workflows.build(model)
    assert stored_timings
    assert gpu.build.timings == stored_timings
    cache_path.write_bytes(b"damaged")
    workflows.build(model)
    assert cache_path.read_bytes() == stored_timings


def test_rtx_build_targets_local_gpu(gpu, model):
    gpu.capability = (8, 9)
    workflows.build(model, rtx=True)
    assert [target.name for target in gpu.build.targets] == ["SM89"]


def test_rtx_build_rejects_unsupported_gpu(gpu, model):
    gpu.name = "Orin"
    gpu.capability = (8, 7)
    with pytest.raises(DgdeployError, match=r"does not support Orin\. Build without --rtx"):
        workflows.build(model, rtx=True)


def test_build_failure_preserves_previous_engine(gpu, model, engine_path):
    original_hashes = {path: compute_file_sha256(path) for path in Path().glob("model.*")}
    gpu.failing_call = ("Builder.build_serialized_network", 2)
    with pytest.raises(DgdeployError, match=r"could not build model\.onnx.*--workspace"):
        workflows.build(model)
    hashes = {path: compute_file_sha256(path) for path in Path().iterdir() if path.is_file()}
    assert hashes == original_hashes


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("a = Conv (x, kernel)\n features = Unknown (a)", "It has no operator Unknown."),
        ("a = Conv (x, kernel)\n features = Conv (a, kernel)", "At Conv 'node4': Kernel weight"),
    ],
)
def test_build_reports_parser_errors_without_assertion_text(
    dgdeploy, tmp_path, body, expected_message
):
    pytest.importorskip("tensorrt_rtx")
    code, out, err = dgdeploy("build", write_model(tmp_path / "a.onnx", make_graph(body)), "--rtx")
    assert (code, out) == (2, "")
    assert expected_message in err
    assert not any(fragment in err for fragment in ("cudaError", "Assertion", "&&", ".cpp"))


def make_qdq_graph(scale=0.1, zero=0, dtype="INT8"):
    inputs = "step" if zero is None else "step, zero"
    graph = make_graph(
        f"""q = QuantizeLinear (x, {inputs})
        dequantized = DequantizeLinear (q, {inputs})
        features = Conv (dequantized, kernel)""",
        step=scale,
    )
    graph.graph.initializer.append(
        numpy_helper.from_array(np.array(zero or 0, dtype.lower()), "zero")
    )
    return graph


@pytest.mark.parametrize(
    ("create_graph", "expected_message"),
    [
        (lambda: make_qdq_graph(dtype="UINT8"), "uint8 tensors"),
        (lambda: make_qdq_graph(zero=None), "omitted"),
        (lambda: make_qdq_graph(zero=3), "a zero point other than 0"),
        (lambda: make_qdq_graph(scale=0), "a scale that is not positive"),
        (lambda: make_graph("features, s, z = DynamicQuantizeLinear (x)"), "DynamicQuantizeLinear"),
        (lambda: quantize_graph(make_tiny_graph(), [make_frames(2)]), "uint8 tensors"),
    ],
)
def test_build_rejects_unsupported_quantization_regardless_of_card(
    model, create_graph, expected_message
):
    assert find_unsupported_quantization(make_qdq_graph()) is None
    with pytest.raises(DgdeployError, match=f"{expected_message}.*model.int8-trt.onnx"):
        workflows.build(write_model(model, create_graph(), "int8-trt"), rtx=True)


def test_redirect_input_to_cast_leaves_one_consumer():
    def list_input_consumers(graph):
        onnx.checker.check_model(graph)
        return [node.op_type for node in graph.graph.node if "image" in node.input]

    graph = make_graph(
        "a = Conv (x, kernel)\n size = Cast <to = 1> (batch_size)\n features = Mul (a, size)"
    )
    graph.graph.node.insert(0, onnx.helper.make_node("Shape", ["image"], ["batch_size"], end=1))
    assert list_input_consumers(graph) == ["Shape", "Cast"]
    redirect_input_to_cast(graph)
    assert list_input_consumers(graph) == ["Cast"]


def test_phase_tracker_follows_nested_phases():
    tracker = trt_progress.PhaseTracker()
    tracker.start_phase("all", None, 2)
    assert tracker.complete_step("all", 0) == 0.5
    tracker.start_phase("part", "all", 4)
    assert [tracker.complete_step("part", step) for step in (0, 3)] == [0.625, 1]


INTERRUPTED_BUILD_SCRIPT = """
import os, signal, time
from tests.helpers.fake_gpu import fake_gpu
from dgdeploy import workflows
from dgdeploy.export.trt_progress import PhaseTracker

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
complete_step = PhaseTracker.complete_step

def send_interrupt(*arguments):
    PhaseTracker.complete_step = complete_step
    time.sleep(0.1)  # lets the main thread start waiting; the next sleep lets it cancel
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(1)
    return complete_step(*arguments)

PhaseTracker.complete_step = send_interrupt
with fake_gpu() as gpu:
    try:
        workflows.build("model.onnx")
    except KeyboardInterrupt:
        print("interrupted with engine", gpu.build.plan)
"""


def test_build_stops_on_sigint_and_writes_nothing(gpu, model):
    """Runs in a subprocess, so that the signal cannot reach the test runner."""
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    command = [sys.executable, "-c", INTERRUPTED_BUILD_SCRIPT]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stdout) == (0, "interrupted with engine None\n"), (
        process.stderr
    )
    assert [path.name for path in Path().iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(
    ("corrupt_engine", "expected_message"),
    [
        (
            lambda engine_path: edit_engine_metadata(engine_path, builder_version="10.7.0"),
            r"TensorRT 10\.7\.0, and this machine has TensorRT 10\.3\.0.*dgdeploy build model.onnx",
        ),
        (
            lambda engine_path: edit_engine_metadata(
                engine_path, gpu="Orin", compute_capability="8.7"
            ),
            r"Orin \(compute capability 8\.7\).*Fake GPU \(8\.6\).*dgdeploy build model.onnx",
        ),
        (
            lambda engine_path: engine_path.write_bytes(engine_path.read_bytes()[:-1]),
            "truncated.*dgdeploy build",
        ),
        (
            lambda engine_path: edit_engine_metadata(engine_path, plan_sha256="0" * 64),
            "another engine.*dgdeploy build",
        ),
        (
            lambda engine_path: Path(f"{engine_path}.json").unlink(),
            "Copy the engine and its metadata file together",
        ),
        (lambda engine_path: Path(f"{engine_path}.json").write_bytes(b"\xff{"), "is damaged"),
        (lambda engine_path: edit_engine_metadata(engine_path, builder="unknown"), "is damaged"),
        (lambda engine_path: edit_engine_metadata(engine_path, max_batch=0), "is damaged"),
        (
            lambda engine_path: edit_engine_metadata(engine_path, format=CARD_FORMAT_VERSION + 1),
            "Upgrade dgdeploy",
        ),
    ],
)
def test_classifier_rejects_incompatible_engine_before_deserializing(
    gpu, engine_path, corrupt_engine, expected_message
):
    corrupt_engine(engine_path)
    with pytest.raises(DgdeployError, match=expected_message):
        Classifier(engine_path)
    assert "Runtime.__init__" not in gpu.calls


def test_classifier_names_missing_tensorrt_library(engine_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(DgdeployError, match=r"built with TensorRT 10\.3\.0.*dgdeploy\[tensorrt\]"):
        Classifier(engine_path)


def test_build_rejects_tensorrt_before_10_3(gpu, model):
    sys.modules["tensorrt"].__version__ = "8.6.2"
    with pytest.raises(DgdeployError, match=r"8\.6\.2 is too old.*JetPack 6\.1"):
        workflows.build(model)


def test_build_rejects_wheel_newer_than_cuda_driver(gpu, model):
    gpu.cuda = 11080
    with pytest.raises(DgdeployError, match=r"is for CUDA 1\d, .* up to CUDA 11\.8"):
        workflows.build(model, rtx=True)


def test_read_engine_opens_stored_version_1_metadata():
    stored = STORED_DIRECTORY / "plan-1"
    _, card = read_engine(stored / "model.plan")
    assert (card.format, card.builder, card.max_batch) == (1, "tensorrt", 8)
    assert (card.card.classes, card.card.pixels.height) == (("ant", "bee", "cat"), 8)


@pytest.mark.parametrize("machine", ["fake", pytest.param("real", marks=pytest.mark.gpu)])
def test_exported_engine_works_with_bench_verify_and_predict(dgdeploy, run, request, machine):
    if machine == "fake":
        request.getfixturevalue("gpu")
    elif unavailable_reason := workflows.doctor().missing["build"]:
        pytest.skip(unavailable_reason)
    code, out, _ = dgdeploy("export", "--fp16")
    assert code == 0
    assert "model.plan on tensorrt (TensorRT " in out
    _, card = read_engine(run.directory / "model.plan")
    assert (card.onnx, card.verdict in ("pass", "unproven")) == ("model.fp16.onnx", True)

    code, out, _ = dgdeploy("bench", "--engine", "model.plan", "--seconds", 0.01, "--cuda-graphs")
    assert code == 0
    assert all(stage in out for stage in ("copy-in", "compute", "copy-out", "with CUDA graphs"))
    verdict = json.loads(dgdeploy("verify", "model.plan", "--json").out)
    assert (verdict["backend"], verdict["device"]) == ("tensorrt", card.gpu)
    assert (verdict["sha256"], verdict["notes"]) == (card.plan_sha256, [])
    image = run.load_split().train.get_path(0)
    label = Classifier(run.model()).predict(image).label
    assert json.loads(dgdeploy("predict", "model.plan", image, "--json").out)["label"] == label
    assert dgdeploy("build", "model.int8-trt.onnx", "--out", "int8.plan").code == 0


@pytest.mark.parametrize(
    ("transform_logits", "expected_message"),
    [
        (np.zeros_like, "every image gets the same logits"),
        (lambda logits: logits[:1], "accuracy dropped"),
        (lambda logits: logits if len(logits) > 1 else -logits, "accuracy dropped"),
        (lambda logits: logits * np.inf, "not finite"),
    ],
    ids=["constant", "first row only", "wrong at batch size 1", "overflow"],
)
def test_build_preserves_previous_engine_if_parity_check_fails(
    dgdeploy, gpu, run, transform_logits, expected_message
):
    engine_path = run.directory / "model.plan"
    engine_path.write_bytes(b"deployed engine")
    gpu.transform_logits = transform_logits
    code, out, _ = dgdeploy("build", "model.fp16.onnx")
    assert code == 1
    assert expected_message in out
    assert engine_path.read_bytes() == b"deployed engine"
    assert read_engine(run.get_rejected_path("model.plan"))[1].verdict == "fail"


def test_build_marks_engine_unverified_without_images(dgdeploy, gpu, run):
    metadata_path = run.directory / "run.json"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | {"data": "gone"}))
    assert dgdeploy("build", "--strict").code == 2
    assert dgdeploy("build", "--data", "absent").code == 2
    assert not (run.directory / "model.plan").exists()
    code, out, _ = dgdeploy("build")
    assert code == 0
    assert "It is unverified. Cannot read" in out
    assert read_engine(run.directory / "model.plan")[1].verdict == "unverified"


def test_build_verifies_engine_from_bundle_without_run(dgdeploy, gpu, run):
    workflows.pack(out="bundle")
    shutil.rmtree("runs")
    result = json.loads(dgdeploy("build", "bundle/model.int8-trt.onnx", "--json").out)
    assert (result["path"], result["verdict"]["backend"]) == ("bundle/model.plan", "tensorrt")
    with closing(open_backend(Path(result["path"]))) as backend:
        assert backend.card.precision == "int8-trt"


def test_export_preserves_onnx_files_and_results_if_build_fails(dgdeploy, gpu, run, monkeypatch):
    graph = onnx.load(run.model())
    monkeypatch.setattr("dgdeploy.training.stripping.export_to_onnx", lambda *_: graph)
    gpu.failing_call = ("Builder.build_serialized_network", 1)
    with fake_cuda_provider():
        code, out, err = dgdeploy("export")
    assert code == 2
    assert {"cuda", "cpu"} <= set(read_card(run.model()).backends)
    assert "model.onnx on cuda" in out
    assert "The ONNX files are written, but no TensorRT engine was built." in err
    assert "TensorRT 10.3.0 could not build" in err
