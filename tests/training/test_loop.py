"""Runs that end before their last epoch: by convergence, by a callback, or by `--finish`."""

import re
from pathlib import Path

import numpy as np
import pytest

from dgdeploy import DgdeployError, workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.artifacts.run_metadata import EarlyStop
from dgdeploy.config.loader import load_recipe, override_recipe
from dgdeploy.training import loop, runner
from dgdeploy.training.resume import restore_recipe
from dgdeploy.training.trainer import Trainer
from tests.helpers.training import raise_interrupt

FAST_OVERRIDES = ["model.backbone=pixel_mlp", "model.size=8", "train.device=cpu"]


@pytest.fixture
def train(recipe, monkeypatch):
    """Return `workflows.train` for a run of 10 epochs that saves its state after each."""
    monkeypatch.setattr(loop, "_MIN_SAVE_INTERVAL_SECONDS", -1)

    def train_run(out, *overrides, **options):
        all_overrides = [*FAST_OVERRIDES, "train.epochs=10", *overrides]
        return workflows.train(recipe, out=out, overrides=all_overrides, **options)

    return train_run


@pytest.fixture
def constant_metrics(monkeypatch):
    """Make the accuracy constant, and return overrides that make the losses nearly so."""
    monkeypatch.setattr(loop, "compute_validation_accuracy", lambda _: 0.5)
    return ["train.learning_rate=1e-6", "train.swa_start_fraction=0.3"]


def interrupt_after(epoch):
    def raise_interrupt_after_epoch(metrics):
        if metrics.epoch == epoch:
            raise KeyboardInterrupt

    return raise_interrupt_after_epoch


def test_train_stops_at_same_epoch_and_weights_when_resumed(train, constant_metrics):
    expected = train("uninterrupted", *constant_metrics).result
    assert expected.early_stop == EarlyStop("converged", trained_epochs=7, planned_epochs=10)
    for epoch in (5, 7):  # within the plateau, and between the stop and the scoring
        with pytest.raises(KeyboardInterrupt):
            train(f"run{epoch}", *constant_metrics, callback=interrupt_after(epoch))
        result = train(f"run{epoch}", *constant_metrics, resume=True).result
        assert result.early_stop == expected.early_stop
        assert result.checkpoint_sha256 == expected.checkpoint_sha256


def test_train_resumes_run_of_earlier_release_without_early_stopping(train, constant_metrics):
    with pytest.raises(KeyboardInterrupt):
        train("run", *constant_metrics, callback=interrupt_after(1))
    path = Path("run/recipe.toml")
    path.write_text(re.sub(r"early_stopping = .*", "", path.read_text()))

    run = train("run", *constant_metrics, resume=True)

    assert run.result.early_stop is None
    assert run.load_epochs()[-1].epoch == 10


def test_restore_recipe_ignores_early_stopping_in_adaptation(train, recipe):
    run = train("run", "train.epochs=1")
    adaptation = load_recipe(recipe, ["adapt.run=parent"])
    run.recipe = override_recipe(adaptation, {"train.early_stopping": False})
    assert restore_recipe(run, adaptation, run.load_split(), (), "") == run.recipe


def test_train_passes_every_epoch_to_callback_and_stops_only_on_true(train):
    received_epochs = []

    def record_epoch(metrics):
        received_epochs.append(metrics)
        return [None, False, 12, np.True_][metrics.epoch - 1]

    run = train("run", callback=record_epoch)

    assert run.result.early_stop == EarlyStop("callback", trained_epochs=4, planned_epochs=10)
    *earlier_epochs, last_epoch = run.load_epochs()
    assert received_epochs[:3] == earlier_epochs
    assert (last_epoch.losses, last_epoch.stop_reason) == (received_epochs[3].losses, "callback")


def test_train_records_no_early_stop_after_last_epoch(train):
    assert train("run", "train.epochs=1", callback=lambda _: True).result.early_stop is None


def test_train_rejects_callback_that_is_not_callable(train):
    with pytest.raises(DgdeployError, match="callback must be callable, got 'print'"):
        train("run", callback="print")


def test_finish_keeps_best_epoch_without_trainer(train, monkeypatch):
    def use_accuracies(*accuracies):
        iterator = iter(accuracies)
        monkeypatch.setattr(loop, "compute_validation_accuracy", lambda _: next(iterator))

    backbone = "model.backbone=test_resnet", "model.size=32"
    use_accuracies(0.5, 0.7)
    expected = train("stopped", *backbone, callback=lambda metrics: metrics.epoch == 2)
    use_accuracies(0.5, 0.7, 0.6)
    with pytest.raises(KeyboardInterrupt):
        train("run", *backbone, callback=interrupt_after(3))
    monkeypatch.setattr(Trainer, "__init__", None)

    run = train("run", *backbone, finish=True)

    assert run.result.early_stop == EarlyStop("interrupted", trained_epochs=3, planned_epochs=10)
    assert run.result.selected_epoch == 2
    assert run.result.checkpoint_sha256 == expected.result.checkpoint_sha256
    assert np.array_equal(run.load_reference_set().logits, expected.load_reference_set().logits)
    assert not run.training_state_path.exists()
    assert train("run", *backbone, resume=True).result == run.result


def test_finish_records_no_early_stop_if_scoring_was_interrupted(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runner, "store_model", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train("run", "train.epochs=2")
    assert train("run", "train.epochs=2", finish=True).result.early_stop is None


def test_train_command_offers_finish_once_an_epoch_is_saved(dgdeploy, recipe, monkeypatch):
    overrides = [*FAST_OVERRIDES, "train.epochs=5"]
    command = ["train", recipe, "--out=run", *(f"--set={override}" for override in overrides)]
    assert "run is not a run directory" in dgdeploy(*command, "--finish").err
    assert not Path("run").exists()

    monkeypatch.setattr(loop, "compute_validation_accuracy", raise_interrupt)
    assert dgdeploy(*command).err.rstrip().endswith("repeat the command with --resume.")
    code, _, err = dgdeploy(*command, "--finish")
    assert code == 2
    assert "has no saved epoch" in err

    def interrupt_third_epoch(_):
        if Path("run/metrics.jsonl").exists() and len(Run.open_directory().load_epochs()) == 2:
            raise KeyboardInterrupt
        return 0.5

    monkeypatch.setattr(loop, "compute_validation_accuracy", interrupt_third_epoch)
    monkeypatch.setattr(loop, "_MIN_SAVE_INTERVAL_SECONDS", 1e9)  # only epoch 1 is saved
    assert "or with --finish to keep its best epoch" in dgdeploy(*command, "--resume").err
    assert "--finish" in dgdeploy("export").err
    code, out, _ = dgdeploy(*command, "--resume", "--finish")
    assert code == 0
    assert "stopped after 1 of 5 epochs, because it was interrupted" in out
    assert [metrics.stop_reason for metrics in Run.open_directory().load_epochs()] == [
        "interrupted"
    ]
