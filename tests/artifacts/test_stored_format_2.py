"""Recipes, runs, cards and bundles in format 2 still open, adapt and export."""

import shutil

import pytest

from dgdeploy import Classifier, workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.config.loader import load_recipe
from dgdeploy.data.split import PSEUDO_LABELLED
from tests.helpers.paths import STORED_DIRECTORY


@pytest.fixture(autouse=True)
def _copy_stored_files(tmp_path):
    shutil.copytree(STORED_DIRECTORY / "v2", tmp_path, dirs_exist_ok=True)


def test_stored_recipe_keeps_renamed_keys_and_second_root():
    recipe = load_recipe("recipe.toml")
    train = recipe.train
    assert recipe.augment.fourier_mix_probability == 0.1
    assert (train.rsc_probability, train.swa_start_fraction) == (0.2, 0.5)
    assert (train.head_only_fraction, train.initial_size_fraction) == (0.1, 0.8)
    assert workflows.check(recipe).domains["site"].classes == {"blue": 14, "red": 14}


def test_stored_adapted_run_exports_with_its_calibration():
    run = Run.open_directory("run")
    assert run.recipe.adapt.steps == 8
    assert (run.load_split().role == PSEUDO_LABELLED).sum() == 4
    (exported_file,) = workflows.export(run, plan=False, strict=True).files
    with Classifier(exported_file.path) as classifier:
        assert classifier.card.calibration.recall == {"red": 0.7}


def test_stored_model_predicts_and_verifies_in_bundle():
    with Classifier("bundle") as classifier:
        prediction = classifier.predict("site/crimson/9.png")
    assert (prediction.label, prediction.needs_review) == ("red", False)
    assert workflows.verify("bundle", data="images").verdict == "pass"


def test_stored_card_excludes_adapted_frames_without_its_run():
    shutil.move("run/model.onnx", "model.onnx")
    shutil.rmtree("run")
    shutil.rmtree("bundle")
    assert workflows.evaluate("model.onnx", data="site.toml").domains["site"].images == 22
