"""`export --frame-size`, and the commands that take its files."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from dgdeploy import Classifier, DgdeployError, workflows
from dgdeploy.evaluation.activation_maps import compute_activation_maps
from dgdeploy.export.frame_graph import build_frame_model
from dgdeploy.export.onnx_utils import save_model
from dgdeploy.runtime.backends.onnxruntime_cpu import CpuBackend
from dgdeploy.runtime.backends.openvino import OpenVinoBackend
from dgdeploy.runtime.card import read_card
from dgdeploy.runtime.frame import FrameConfig
from dgdeploy.workflows import _export
from tests.helpers.fake_gpu import fake_gpu
from tests.helpers.graphs import make_frames, write_frame_model, write_model

FRAME_CONFIG = FrameConfig((96, 72), "bgr")


def write_frame_file(run, frame_config=FRAME_CONFIG, precision="fp32"):
    source_path = run.model(precision)
    card = read_card(source_path).with_frame(frame_config)
    path = run.model(precision, is_frame=True)
    save_model(build_frame_model(onnx.load(source_path), card), card, path)
    return path


@pytest.fixture
def cached_trace(exported, monkeypatch):
    """Replace the trace of the checkpoint, which takes seconds, with the exported graph."""

    class StrippedModel:
        def __init__(self, run):
            self.graph = onnx.load(exported.model())
            self.removed = []
            self.trained_parameters = self.shipped_parameters = 1

    monkeypatch.setattr(_export, "strip_run", StrippedModel)


def test_export_writes_frame_files_and_removes_stale_ones(dgdeploy, run, cached_trace):
    stale_path = write_frame_file(run, FrameConfig(None), "int8")
    arguments = ("--frame-size", "96x72", "--channels", "bgr", "--fp16", "--no-plan")
    code, out, _ = dgdeploy("export", *arguments)
    assert code == 0
    assert "The frame files take 96x72 BGR frames" in out
    assert f"{stale_path.name}: it had another frame size" in out
    frame_paths = sorted(run.directory.glob("*.frame.*"))
    assert [path.name for path in frame_paths] == ["model.frame.fp16.onnx", "model.frame.onnx"]
    assert {read_card(path).frame for path in frame_paths} == {FRAME_CONFIG}

    assert workflows.export(run, plan=False).removed == []
    site = run.load_split().train.get_path(0).parents[2] / "chalk"
    workflows.calibrate(run, data=site, max_error=0.05)
    result = workflows.export(run, frame_size=(96, 72), channels="bgr", plan=False)
    assert [path.name for path in result.removed] == ["model.frame.fp16.onnx"]
    frame_file = result.files[-1]
    assert read_card(frame_file.path).review_margins == result.calibration.review_margins != ()
    assert {verdict.verdict for verdict in frame_file.verdicts} == {"pass"}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("--frame-size", "1080p"), "must be WIDTHxHEIGHT, as in 1920x1080, or any, got '1080p'"),
        (("--frame-size", "0x10"), "from 1 to 8192, got (0, 10)"),
        (("--frame-size", "9000x10"), "from 1 to 8192, got (9000, 10)"),
        (("--channels", "bgr"), "Add --frame-size"),
    ],
)
def test_export_rejects_invalid_frame_options(dgdeploy, arguments, expected_message):
    code, _, err = dgdeploy("export", *arguments)
    assert code == 2
    assert expected_message in " ".join(err.split())


@pytest.mark.parametrize("frame_config", [FRAME_CONFIG, FrameConfig(None)])
def test_verify_passes_frame_file_to_rounding(run, frame_config):
    result = workflows.verify(write_frame_file(run, frame_config))
    assert result.verdict == "pass"
    assert max(row.logit_error for row in result.domains.values()) < 1e-3
    assert f"model.onnx on the same {frame_config.describe_frames()}" in result.notes[0]


def test_verify_fails_frame_file_with_wrong_resizing(run):
    path = write_frame_file(run)
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.name.startswith("frame_input") and tuple(tensor.dims[:1]) == (32,):
            shifted = np.roll(numpy_helper.to_array(tensor), 1, axis=1)
            tensor.CopyFrom(numpy_helper.from_array(shifted, tensor.name))
    onnx.save(model, path)
    assert "fp32 logits differ" in workflows.verify(path, backend="cpu").failures[0]

    run.model().unlink()
    with pytest.raises(DgdeployError, match=r"reference for a frame file is .*model\.onnx"):
        workflows.verify(path)


def test_build_without_cpu_backend_leaves_frame_engine_unverified(run, monkeypatch):
    for backend_class in (CpuBackend, OpenVinoBackend):
        monkeypatch.setattr(backend_class, "get_unavailable_reason", lambda: "It is missing.")
    with fake_gpu():
        result = workflows.build(write_frame_file(run))
    assert (result.accepted, result.verdict) == (True, None)
    assert "no CPU backend is installed" in result.unverified


def test_frame_file_works_with_all_commands(dgdeploy, run, shapes):
    path = write_frame_file(run, precision="int8")
    site = shapes / "chalk"
    result = workflows.verify(path, data=site)
    assert result.parity != "fail"
    assert "Both files got the same 96x72 BGR frames" in " ".join(result.notes)
    assert dgdeploy("evaluate", path, "--data", site).code == 0
    assert dgdeploy("predict", path, site).code == 0
    assert dgdeploy("bench", path, "--seconds", 0.01, "--batch", 2).code == 0


def test_pack_carries_frame_files_labels_and_card(run, tmp_path):
    write_frame_file(run)
    with fake_gpu():
        assert workflows.build(run.model(is_frame=True), max_batch=2).verdict.verdict == "pass"
    bundle = shutil.move(workflows.pack(run).directory, tmp_path / "moved")
    card = json.loads((bundle / "card.json").read_text())
    assert card["frame"] == {"size": [96, 72], "channels": "bgr"}
    assert (bundle / "labels.txt").read_text().splitlines() == card["classes"]
    result = workflows.verify(bundle / "model.frame.onnx", backend="cpu")
    assert (result.verdict, "synthesized from the packed images" in result.notes[0]) == (
        "pass",
        True,
    )

    repository = workflows.pack(run, triton=True).directory
    for name in ("classifier_frame_fp32", "classifier_frame_plan"):
        config = (repository / name / "config.pbtxt").read_text()
        assert 'name: "frame" data_type: TYPE_UINT8 dims: [72, 96, 3]' in config
        assert 'name: "probabilities" data_type: TYPE_FP32 dims: [4] label_filename' in config


def test_activation_maps_of_frame_file_match_those_of_fp32_file(tmp_path):
    maps = []
    for path in (write_model(tmp_path / "a.onnx"), write_frame_model(tmp_path / "b.onnx", (12, 8))):
        with Classifier(path, "cpu") as classifier:
            backend = classifier.backend_instance
            maps.append(compute_activation_maps(path, backend, make_frames(2), np.array([0, 1])))
    assert [result.method for result in maps] == ["cam", "cam"]
    np.testing.assert_allclose(maps[0].maps, maps[1].maps, atol=1e-4)
