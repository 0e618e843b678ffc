"""Files of format 1 open, and files of a newer format are rejected."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from dgdeploy import Classifier, DgdeployError
from dgdeploy.artifacts.run import Run
from dgdeploy.config.loader import load_recipe
from dgdeploy.data.builder import read_split
from dgdeploy.runtime.pixels import PreprocessConfig
from tests.helpers.images import STORED_V1

CLASSES = ("007", "=green", "bleu foncé")


@pytest.fixture
def stored_run(tmp_path):
    return Run.open_directory(shutil.copytree(STORED_V1, tmp_path / "v1") / "run")


def test_stored_recipe_gives_stored_split(stored_run):
    recipe = load_recipe("v1/recipe.toml")
    assert recipe.data == stored_run.recipe.data
    assert (stored_run.recipe.model.size, stored_run.recipe.train.epochs) == (8, 1)
    actual = read_split(recipe.data)
    expected = stored_run.load_split()
    assert actual.index.paths == expected.index.paths
    assert (actual.index.group == expected.index.group).all()
    assert (actual.role == expected.role).all()


def test_stored_run_opens(stored_run):
    split = stored_run.load_split()
    assert split.index.classes == CLASSES
    assert [len(subset) for subset in (split.train, split.validation, split.held_out)] == [3, 3, 6]
    assert stored_run.result.domains["night"].images == 6
    assert [epoch.epoch for epoch in stored_run.load_epochs()] == [1]
    for index in (split.evaluation, split.held_out):
        assert (stored_run.load_reference_logits(index.file_hash).argmax(1) == index.label).all()


def test_stored_card_preprocessing_is_applied():
    with Classifier(STORED_V1 / "run/model.onnx") as model:
        assert model.classes == CLASSES
        assert model.card.pixels == PreprocessConfig(8, 8, 12, (0, 0, 0.5, 1))
        frame = np.zeros((20, 40, 3), np.uint16)
        frame[:, :20, 1] = 1600
        frame[:, 20:, 0] = 4095
        assert model.embed(frame).tolist() == pytest.approx([0, 100, 0], abs=2)


def test_stored_model_passes_parity_check(stored_run, dgdeploy):
    code, out, _ = dgdeploy("verify", stored_run.model(), "--json", "--strict")
    assert (code, json.loads(out)["verdict"]) == (0, "pass")


@pytest.mark.parametrize(
    ("name", "old", "command"),
    [
        ("recipe.toml", b"format = 1", ("check", "v1/recipe.toml")),
        ("run/run.json", b'"format": 1', ("verify", "v1/run")),
        ("run/model.onnx", b'"format":1', ("predict", "v1/run/model.onnx", "v1/images")),
    ],
)
def test_commands_reject_newer_format_version(stored_run, dgdeploy, name, old, command):
    path = Path("v1", name)
    path.write_bytes(path.read_bytes().replace(old, old[:-1] + b"9"))
    code, _, err = dgdeploy(*command)
    assert code == 2
    assert "has format 9" in err
    assert "Upgrade dgdeploy" in err


@pytest.mark.parametrize(("old", "new"), [(b'"version":1', b'"version":2'), (b"region", b"rotate")])
def test_classifier_rejects_unknown_preprocessing(stored_run, old, new):
    stored_run.model().write_bytes(stored_run.model().read_bytes().replace(old, new))
    with pytest.raises(DgdeployError, match="pixels"):
        Classifier(stored_run.model())


@pytest.mark.parametrize("name", ["run.json", "split.jsonl", "reference.npz"])
def test_verify_names_damaged_run_file(stored_run, dgdeploy, name):
    path = stored_run.directory / name
    path.write_bytes(path.read_bytes()[:-40])
    code, _, err = dgdeploy("verify", stored_run.model(), "--run", stored_run.directory)
    assert code == 2
    assert f"{name} is missing or damaged" in err


def test_reference_file_detects_flipped_bit(stored_run):
    file_hashes = stored_run.load_split().evaluation.file_hash
    path = stored_run.directory / "reference.npz"
    content = bytearray(path.read_bytes())
    content[content.index(stored_run.load_reference_logits(file_hashes).tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(DgdeployError, match="damaged"):
        stored_run.load_reference_logits(file_hashes)


@pytest.mark.parametrize("member", ["keys", "logits"])
def test_reference_file_is_never_unpickled(stored_run, member):
    class PickleProbe:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    file_hashes = stored_run.load_split().evaluation.file_hash
    arrays = {"keys": file_hashes, "logits": np.zeros((len(file_hashes), 3), np.float32)}
    np.savez(stored_run.directory / "reference.npz", **arrays | {member: np.array([PickleProbe()])})
    with pytest.raises(DgdeployError, match="damaged"):
        stored_run.load_reference_logits(file_hashes)
    assert not Path("unpickled").exists()


def test_stored_recipe_disables_techniques_added_later(stored_run):
    def get_values(recipe):
        return (
            recipe.augment.fourier_mix_probability,
            recipe.train.label_smoothing,
            recipe.train.rsc_probability,
        )

    assert get_values(stored_run.recipe) == (0, 0, 0)
    assert min(get_values(load_recipe("v1/recipe.toml"))) > 0
