"""Runs that earlier releases stored still open, resume and export."""

import json
import shutil
from pathlib import Path

import pytest

from dgdeploy import DgdeployError, workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.config.loader import list_default_keys, load_recipe, override_recipe
from dgdeploy.data.builder import read_index, read_split
from dgdeploy.evaluation.results import ParityResult
from dgdeploy.training.resume import restore_recipe
from dgdeploy.workflows._sweep import _Job, _load_split
from tests.helpers.paths import STORED_DIRECTORY

STORED_RUNS = STORED_DIRECTORY / "v1-runs"


@pytest.fixture(autouse=True)
def _copy_stored_runs(tmp_path):
    shutil.copytree(STORED_RUNS, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["finished", "student", "imported"])
def test_stored_checkpoint_exports_with_its_reference_logits(name):
    (exported_file,) = workflows.export(name, plan=False, strict=True).files
    assert exported_file.accepted


def test_stored_verdict_log_is_read_completely():
    lines = Path("finished/verdicts.jsonl").read_text().splitlines()
    expected = [(record["sha256"], record["verdict"]) for record in map(json.loads, lines)]
    actual = [
        (result.sha256, result.verdict)
        for result in Run.open_directory("finished").load_verdicts(ParityResult)
    ]
    assert len(expected) == 5
    assert actual == expected


def test_stored_int8_model_verifies():
    assert workflows.verify("finished/model.int8.onnx").is_accepted()


def test_stored_training_state_resumes_on_its_split():
    stored_split = Path("unfinished/split.jsonl").read_bytes()
    stored_pixels = json.loads(Path("unfinished/run.json").read_text())["pixels"]
    (first_epoch,) = Run.open_directory("unfinished").load_epochs()

    run = workflows.train("recipe.toml", out="unfinished", resume=True)

    assert [metrics.epoch for metrics in run.load_epochs()] == [1, 2]
    assert run.load_epochs()[0] == first_epoch
    assert run.metadata.format == 1
    assert json.loads(Path("unfinished/run.json").read_text())["pixels"] == stored_pixels
    assert Path("unfinished/split.jsonl").read_bytes() == stored_split
    assert [score.images for score in run.result.domains.values()] == [8, 3, 10]


def test_first_release_run_resumes_with_its_former_defaults():
    stored_split = Path("first-release/split.jsonl").read_bytes()
    options = {"out": "first-release", "resume": True}
    with pytest.raises(DgdeployError, match=r"had train\.frozen_stages = 1\."):
        workflows.train("first-release.toml", overrides=["train.frozen_stages=2"], **options)

    run = workflows.train("first-release.toml", **options)

    assert len(run.load_epochs()) == 2
    assert Path("first-release/split.jsonl").read_bytes() == stored_split


def test_restore_recipe_returns_former_defaults():
    run = Run.open_directory("first-release")
    recipe = load_recipe("first-release.toml")
    recipe = override_recipe(recipe, {"train.learning_rate": 2e-3})
    restored = restore_recipe(
        run, recipe, run.load_split(), list_default_keys("first-release.toml"), ""
    )
    assert (restored.train.frozen_stages, restored.train.rsc_probability) == (1, 0)
    assert restored.augment == run.recipe.augment


def test_sweep_uses_stored_split_for_every_run_of_a_fold():
    run = Run.open_directory("unfinished")
    recipe = load_recipe("recipe.toml")
    # Swap the stored roles, so that `split_index` cannot reproduce the split.
    lines = Path("unfinished/split.jsonl").read_text().replace('"train"', '"exchanged"')
    lines = lines.replace('"validation"', '"train"').replace('"exchanged"', '"validation"')
    Path("unfinished/split.jsonl").write_text(lines)
    jobs = [_Job(recipe, "fold", Path(name)) for name in ("not-started", "unfinished")]

    split = _load_split(read_index(recipe.data), jobs)

    assert split.train.paths == run.load_split().train.paths
    assert split.train.paths != read_split(recipe.data).train.paths
