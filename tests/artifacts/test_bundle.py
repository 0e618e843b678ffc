import json
import re
import shutil
import subprocess
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import dgdeploy as package
from dgdeploy import workflows
from dgdeploy.artifacts.bundle import Bundle
from dgdeploy.data.loader import iter_image_batches
from dgdeploy.runtime.card import read_card
from dgdeploy.utils.filesystem import compute_file_sha256
from tests.helpers.fake_gpu import fake_gpu
from tests.helpers.graphs import write_model
from tests.helpers.paths import STORED_DIRECTORY

MODEL_NAMES = ["model.onnx", "model.fp16.onnx", "model.int8.onnx", "model.int8-trt.onnx"]


@pytest.fixture(scope="module")
def packed(exported, tmp_path_factory):
    return workflows.pack(exported, out=tmp_path_factory.mktemp("packed") / "bundle").directory


@pytest.fixture
def bundle(packed):
    return shutil.copytree(packed, Path("moved"))


def create_environment(extra, directory):
    """Create a venv with symlinks to dgdeploy and the requirements of `extra`."""
    venv.create(directory, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": directory}))
    (site / "dgdeploy").symlink_to(Path(package.__file__).parent)

    def link_requirements(name, extras):
        for requirement in map(Requirement, distribution(name).requires or ()):
            marker = requirement.marker
            if marker is None or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                installed = distribution(requirement.name)
                for top_level_name in {file.parts[0] for file in installed.files} - {
                    "..",
                    "__pycache__",
                }:
                    if not (site / top_level_name).exists():
                        (site / top_level_name).symlink_to(installed.locate_file(top_level_name))
                link_requirements(requirement.name, requirement.extras)

    link_requirements("dgdeploy", [extra])
    return directory / "bin/python"


def test_moved_bundle_verifies_with_only_cpu_extra(exported, bundle, tmp_path):
    python = create_environment("cpu", tmp_path / "device")
    for module_name in ("torch", "onnx", "cuda"):
        assert subprocess.run([python, "-I", "-c", f"import {module_name}"]).returncode == 1
    command = [python, "-I", "-m", "dgdeploy", "verify", "model.int8.onnx", "--json"]
    process = subprocess.run(command, cwd=bundle, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    logged = map(json.loads, (exported.directory / "verdicts.jsonl").read_text().splitlines())
    expected_record = next(
        record for record in logged if (record["precision"], record["backend"]) == ("int8", "cpu")
    )
    assert json.loads(process.stdout)["domains"] == expected_record["domains"]
    last_line = (bundle / "verdicts.jsonl").read_text().splitlines()[-1]
    assert json.loads(last_line) == json.loads(process.stdout)


def test_bundle_contains_no_absolute_path(exported, packed):
    assert {path.name for path in packed.glob("*.onnx")} == set(MODEL_NAMES)
    for file in packed.glob("*.*"):
        assert str(exported.directory.parent).encode() not in file.read_bytes()


def test_bundle_images_are_preprocessed_exactly_once(run):
    metadata_path = run.directory / "run.json"
    content = json.loads(metadata_path.read_text())
    content["pixels"]["region"] = [0.25, 0, 1, 0.5]
    metadata_path.write_text(json.dumps(content))
    run.reload_metadata()
    index = run.load_evaluation_index()
    reference_set = Bundle(workflows.pack().directory).load_reference_set()

    (actual,) = reference_set.iter_batches(run.metadata.pixels, len(index))

    (expected,) = iter_image_batches(index, run.metadata.pixels, len(index))
    assert run.metadata.pixels.region == (0.25, 0, 1, 0.5)
    np.testing.assert_array_equal(actual, expected)


def test_commands_accept_bundle_as_argument_or_working_directory(dgdeploy, bundle, monkeypatch):
    assert dgdeploy("verify", bundle).code == 0
    shutil.copy(bundle / "model.onnx", "alone.onnx")
    assert "Name one with --run" in dgdeploy("verify", "alone.onnx").err
    assert dgdeploy("verify", "alone.onnx", "--run", bundle).code == 0
    monkeypatch.chdir(bundle)
    assert dgdeploy("bench", "--seconds", 0.01).code == 0


def test_bundle_find_ignores_unrelated_bundle_json(dgdeploy, run):
    Path("bundle.json").write_text("[]")
    assert dgdeploy("verify").code == 0


def test_verify_rejects_bundle_with_another_checkpoint(dgdeploy, bundle):
    code, _, err = dgdeploy("verify", write_model(bundle / "other.onnx"), "--run", bundle)
    assert (code, "another checkpoint" in err) == (2, True)


def test_bundle_without_images_verifies_on_original_images(dgdeploy, run):
    assert "--data IMAGES" in dgdeploy("pack", "--no-images", "--out", "private").out
    assert not list(Path("private").rglob("*.png"))
    code, _, err = dgdeploy("verify", "private")
    assert (code, "packed without images" in err) == (2, True)
    assert dgdeploy("verify", "private", "--data", run.load_split().index.root).code == 0


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-2])


@pytest.mark.parametrize(
    "name", ["bundle.json", "evaluation.jsonl", "reference.npy", "images/000003.png"]
)
@pytest.mark.parametrize("damage", [Path.unlink, truncate_file])
def test_damaged_bundle_gives_error_and_no_verdict(dgdeploy, bundle, name, damage):
    damage(bundle / name)
    code, out, err = dgdeploy("verify", bundle)
    assert (code, out) == (2, "")
    assert name in err
    assert "Copy the whole bundle again." in err


def test_bundle_rejects_newer_format_version(dgdeploy, bundle):
    (bundle / "bundle.json").write_text('{"format": 2}')
    assert "Upgrade dgdeploy" in dgdeploy("verify", bundle).err


def test_stored_format_1_bundle_opens():
    stored = Bundle.find_in_directory(STORED_DIRECTORY / "bundle-1")
    reference_set = stored.load_reference_set()
    index = reference_set.index
    assert (stored.manifest.format, stored.manifest.held_out) == (1, ("night",))
    # No evaluation image is a bee, but cat keeps its class index.
    assert (index.classes, index.label.tolist()) == (("ant", "bee", "cat"), [0, 2])
    assert (index.domains, index.group.tolist()) == (("day", "night"), [7, 2**64 - 1])
    assert reference_set.logits.tolist() == [[2, 0, -1], [0, 1, 3]]
    preprocess_config = read_card(write_model(Path("model.onnx"))).pixels
    (pixels,) = reference_set.iter_batches(preprocess_config, 2)
    assert pixels[:, 0, 0].tolist() == [[10, 20, 30], [40, 50, 60]]


def test_pack_overwrites_nothing_and_leaves_no_partial_output(dgdeploy, run):
    Path("occupied").mkdir()
    Path("occupied/.notes").write_text("mine")
    assert "is not empty" in dgdeploy("pack", "--out", "occupied").err
    assert "Cannot read" in dgdeploy("pack", "--out", "new", "--data", "absent").err
    assert {path.name for path in Path().iterdir()} == {"runs", "occupied"}
    write_model(run.model("fp16"))
    assert "exported from another run" in dgdeploy("pack").err
    run.model().unlink()
    assert "Run `dgdeploy export` first" in dgdeploy("pack").err


def test_pack_includes_engine_metadata_and_omits_rtx_engine_from_triton(run):
    with fake_gpu():
        workflows.build(max_batch=5)
        workflows.build(rtx=True, out=run.directory / "rtx.plan")
        assert workflows.verify(workflows.pack().directory / "rtx.plan").verdict == "pass"
    repository = workflows.pack(triton=True)
    assert [name.removeprefix("classifier_") for name in repository.models] == [
        "fp32",
        "fp16",
        "int8",
        "plan",
    ]
    directory = repository.directory / "classifier_plan"
    assert compute_file_sha256(directory / "1/model.plan") == compute_file_sha256(
        run.directory / "model.plan"
    )
    config = (directory / "config.pbtxt").read_text()
    assert config.startswith('platform: "tensorrt_plan"\nmax_batch_size: 5\n')
    assert re.findall(r'name: "(\w+)" data_type: (\w+) dims: \[(.*?)\]', config) == [
        ("image", "TYPE_UINT8", "32, 32, 3"),
        ("logits", "TYPE_FP32", "4"),
        ("embedding", "TYPE_FP32", "96"),
    ]
    assert "KIND_CPU" in (repository.directory / "classifier_int8/config.pbtxt").read_text()
