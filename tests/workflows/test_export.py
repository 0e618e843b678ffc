import json
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx import numpy_helper
from scipy.special import softmax

from dgdeploy import Classifier, workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.cli.result_tables import print_parity_results
from dgdeploy.evaluation import latency
from dgdeploy.evaluation.latency import Latency
from dgdeploy.runtime.card import read_card
from dgdeploy.training import stripping
from dgdeploy.utils.filesystem import compute_file_sha256
from tests.helpers.domain_damage import blank_chalk_domain
from tests.helpers.paths import REPOSITORY_ROOT

OLDEST_PYTHON = REPOSITORY_ROOT / ".venv310/bin/python"


def summarize_graph(path):
    graph = onnx.load(path).graph
    operators = Counter(node.op_type for node in graph.node)
    return operators, sorted(tuple(tensor.dims) for tensor in graph.initializer)


def test_export_graph_is_identical_for_every_method(dgdeploy, recipe):
    graphs, outputs = {}, {}
    for method in ("erm", "stylize+decaug"):
        run = workflows.train(recipe, overrides=[f"method.name={method}"])
        code, outputs[method], _ = dgdeploy("export")
        assert code == 0
        graphs[method] = summarize_graph(run.model())
    assert graphs["stylize+decaug"] == graphs["erm"]
    assert "Strip" not in outputs["erm"]
    for removed in ("stylization", "projector", "context classifiers", "folded"):
        assert removed in outputs["stylize+decaug"]


@pytest.mark.parametrize(
    ("backbone", "method"),
    [("mobilenetv3_small_050", "stylize"), ("test_vit", "decaug"), ("pixel_mlp", "erm")],
)
def test_export_supports_backbone_families_in_every_precision(recipe, backbone, method):
    overrides = [f"model.backbone={backbone}", f"method.name={method}", "model.size=[32,48]"]
    run = workflows.train(recipe, overrides=overrides)
    result = workflows.export(
        run, fp16=True, int8=True, tolerance=0.99
    )  # disables the float fallback
    assert result.files[0].verdicts[0].verdict == "pass"
    for file in result.files:
        onnx.checker.check_model(file.path, full_check=True)
        nodes = onnx.load(file.path).graph.node
        assert [node.op_type for node in nodes if "image" in node.input] == ["Cast"]
    for file in result.files[1:]:
        assert file.size < 0.8 * result.files[0].size


def test_export_embeds_preprocessing_in_model_file(recipe, tmp_path):
    overrides = ["model.mean=[0.1,0.8,0.3]", "model.std=[2.0,0.1,0.5]", "model.size=[24,40]"]
    run = workflows.train(recipe, overrides=overrides)
    workflows.export(run)
    (tmp_path / "device").mkdir()
    index = run.load_split().evaluation
    with Classifier(shutil.move(run.model(), "device")) as model:
        actual = [
            model.predict(index.get_path(image_index)).probabilities
            for image_index in range(len(index))
        ]
    expected = softmax(run.load_reference_logits(index.file_hash) / model.card.temperature, axis=1)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_exported_file_is_self_contained_with_opset_18(exported, precision):
    path = exported.model(precision)
    model = onnx.load(path, load_external_data=False)
    assert model.ir_version == 8
    assert {opset.domain: opset.version for opset in model.opset_import}[""] == 18
    assert not any(tensor.external_data for tensor in model.graph.initializer)
    assert [
        onnx.helper.printable_value_info(value)
        for value in (*model.graph.input, *model.graph.output)
    ] == [
        "%image[UINT8, batchx32x32x3]",
        "%logits[FLOAT, batchx4]",
        "%embedding[FLOAT, batchx96]",
    ]
    assert b"site-packages" not in path.read_bytes()
    card = read_card(path)
    assert (card.precision, card.classes) == (precision, ("circle", "square", "star", "triangle"))


@pytest.mark.skipif(not OLDEST_PYTHON.exists(), reason="needs `make test-3.10` to have run")
def test_exported_files_verify_on_oldest_supported_runtime(run):
    for path in run.list_model_files():
        command = [OLDEST_PYTHON, "-m", "dgdeploy", "verify", path, "--json"]
        result = subprocess.run(command, capture_output=True, text=True)
        if "int8-trt" in path.name:  # this release truncates in an fp16 QuantizeLinear
            assert (result.returncode, "1.30 or later" in result.stdout + result.stderr) == (
                2,
                True,
            )
            continue
        assert result.returncode == 0, result.stderr
        report = json.loads(result.stdout)
        assert report["version"].startswith("ONNX Runtime 1.18")
        assert max(domain["flip_rate"] for domain in report["domains"].values()) < 0.05


def test_exported_int8_weights_cannot_saturate_without_vnni(exported):
    graph = onnx.load(exported.model("int8")).graph
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = [
        (tensors[node.input[0]], tensors[node.input[1]])
        for node in graph.node
        if node.op_type == "DequantizeLinear" and np.ndim(tensors.get(node.input[0])) == 4
    ]
    assert weights  # the float fallback may exclude some layers
    for quantized_weights, scales in weights:
        assert quantized_weights.dtype == np.int8
        assert (
            2 * 255 * int(np.abs(quantized_weights).max()) < 2**15
        )  # a pair of products fits 16 bits
        assert scales.shape == quantized_weights.shape[:1]
    zero_points = [
        tensors[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"
    ]
    assert {zero_point.dtype for zero_point in zero_points} == {np.dtype(np.uint8)}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_verify_fails_and_names_damaged_domain(dgdeploy, run, precision):
    onnx.save(blank_chalk_domain(onnx.load(run.model(precision))), "damaged.onnx")
    code, out, _ = dgdeploy("verify", "damaged.onnx")
    assert code == 1
    assert "In domain chalk, " in out
    report = json.loads(dgdeploy("verify", "damaged.onnx", "--json").out)
    assert [name for name, domain in report["domains"].items() if domain["verdict"] == "fail"] == [
        "chalk"
    ]
    assert (
        report["domains"]["chalk"]["accuracy"]
        < 0.4
        < report["domains"]["chalk"]["reference_accuracy"]
    )


def test_export_keeps_accepted_file_if_new_file_fails(dgdeploy, run, monkeypatch):
    expected_sha256 = compute_file_sha256(run.model())
    damaged = blank_chalk_domain(onnx.load(run.model()))
    monkeypatch.setattr(stripping, "export_to_onnx", lambda *_: damaged)
    code, out, _ = dgdeploy("export")
    assert code == 1
    assert "Rejected" in out
    assert compute_file_sha256(run.model()) == expected_sha256
    assert read_card(run.get_rejected_path("model.onnx")).backends == ()


def test_verify_reports_file_backend_and_device(dgdeploy, run):
    code, out, err = dgdeploy("verify", "model.fp16.onnx", "--json", "--backend", "cpu")
    report = json.loads(out)
    assert code == 0
    assert str(Path("runs/first/model.fp16.onnx")) in err
    assert (report["backend"], report["sha256"]) == ("cpu", compute_file_sha256(run.model("fp16")))
    assert report["device"]
    assert "checked on a CPU" in report["notes"][0]
    for name, score in run.result.domains.items():
        assert report["domains"][name]["images"] == score.images
        assert report["domains"][name]["reference_accuracy"] == score.accuracy


def test_verify_exits_1_for_unproven_only_if_strict(dgdeploy, run):
    code, out, _ = dgdeploy("verify", "model.int8.onnx")
    assert code == 0
    assert "images would give a pass or a fail" in out
    assert dgdeploy("verify", "model.int8.onnx", "--strict").code == 1
    assert dgdeploy("verify", "model.int8.onnx", "--strict", "--tolerance", "25").code == 0
    assert dgdeploy("verify", "--strict").code == 0


def test_verify_reads_moved_images_and_rejects_modified_ones(dgdeploy, run):
    moved_directory = shutil.copytree(run.load_split().index.root, Path("moved"))
    assert dgdeploy("verify", "--data", moved_directory).code == 0
    shutil.copy(moved_directory / "chalk/star/1.png", moved_directory / "chalk/star/0.png")
    code, _, err = dgdeploy("verify", "--data", moved_directory)
    assert code == 2
    assert "0.png has changed" in err


def test_verify_rejects_run_with_another_checkpoint(dgdeploy, run, recipe):
    shutil.copy(run.model(), "copy.onnx")
    other_run = workflows.train(recipe)
    assert Run.open_directory().directory == other_run.directory
    assert dgdeploy("verify", "copy.onnx").code == 0
    code, _, err = dgdeploy("verify", "copy.onnx", "--run", other_run.directory)
    assert code == 2
    assert "another checkpoint" in err


def test_bench_compares_files_and_does_not_recommend_failed_one(dgdeploy, run):
    def run_bench():
        return json.loads(dgdeploy("bench", "--seconds", 0.01, "--json").out)

    report = run_bench()
    assert report["precision"] == "fp32"
    timings = {(timing["precision"], timing["backend"]): timing for timing in report["compared"]}
    assert timings.keys() >= {
        (precision, "cpu") for precision in ("fp32", "fp16", "int8", "int8-trt")
    }
    passed = [timing for timing in timings.values() if timing["passed"]]
    assert {timing["precision"] for timing in passed} == {"fp32", "int8"}
    assert report["recommended"] == min(passed, key=lambda timing: timing["image_to_label"]["p50"])
    assert "Recommended: model." in dgdeploy("bench", run.directory, "--seconds", 0.01).out

    for backend in read_card(run.model("int8")).backends:
        failed = dgdeploy("verify", "model.int8.onnx", "--backend", backend, "--min-recall", 100)
        assert failed.code == 1
    assert run_bench()["recommended"]["precision"] == "fp32"


@pytest.mark.parametrize(
    ("int8_ms", "expected_message"), [(1, "3.0 times as fast"), (4, "no faster than fp32")]
)
def test_export_prints_int8_speedup(dgdeploy, run, monkeypatch, int8_ms, expected_message):
    times = [Latency(ms, ms, ms, 20, 1000 / ms) for ms in (3, int8_ms)]
    monkeypatch.setattr(latency, "measure_interleaved", lambda *_, **__: times)
    assert f"On cpu here it is {expected_message}" in dgdeploy("export", "--int8", "--no-plan").out


def test_export_prints_table_only_for_first_check_and_those_that_do_not_pass(run, capsys):
    passed = workflows.export(run, plan=False).files[0].verdicts[0]
    results = [
        replace(passed, model="first.onnx", notes=["A shared note."]),
        replace(passed, model="second.onnx", notes=["A shared note.", "Its own note."]),
        replace(passed, model="third.onnx", verdict="fail", failures=["The cause."], notes=[]),
    ]
    capsys.readouterr()
    print_parity_results(results)
    out = capsys.readouterr().out
    assert out.count("Checkpoint") == 2
    for text in ("first.onnx", "second.onnx", "third.onnx", "shared note", "own note", "cause"):
        assert out.count(text) == 1
