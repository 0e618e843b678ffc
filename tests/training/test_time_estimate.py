import logging
import math
from types import SimpleNamespace

import pytest

from dgdeploy import workflows
from dgdeploy.data.image_source import ImageSource
from dgdeploy.training import time_estimate
from dgdeploy.training.models.classifier import TrainingModel
from dgdeploy.training.time_estimate import format_duration
from dgdeploy.training.trainer import Trainer


@pytest.fixture
def clock(monkeypatch):
    """A simulated clock that advances with each step, inference and decoded image."""
    clock = SimpleNamespace(durations=[], step_count=0, estimates=[])

    def add_duration(owner, name, compute_seconds):
        method = getattr(owner, name)

        def timed_method(*arguments, **options):
            clock.durations.append(compute_seconds(*arguments))
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, timed_method)

    def compute_step_seconds(trainer, step, *_):
        clock.step_count += 1
        return math.prod(trainer.schedule.get_image_shape(step)) / 100

    def record_estimate(seconds):
        clock.estimates.append(seconds)
        return format_duration(seconds)

    add_duration(Trainer, "step", compute_step_seconds)
    add_duration(TrainingModel, "predict_logits", lambda _, pixels, *__: 0.5 * len(pixels))
    add_duration(ImageSource, "read", lambda *_: 0.2)
    fake_time = SimpleNamespace(perf_counter=lambda: sum(clock.durations))
    monkeypatch.setattr(time_estimate, "time", fake_time)
    monkeypatch.setattr(time_estimate, "format_duration", record_estimate)
    return clock


@pytest.mark.parametrize("override", ["train.cache_gb=0", "train.oracle=true"])
def test_estimate_matches_simulated_duration_without_extra_steps(recipe, clock, caplog, override):
    overrides = ["model.backbone=pixel_mlp", "train.epochs=3", override]
    caplog.set_level(logging.WARNING, "dgdeploy")
    workflows.train(recipe, overrides=overrides)
    expected_seconds, expected_step_count = sum(clock.durations), clock.step_count
    assert clock.estimates == []

    clock.step_count = 0
    caplog.set_level(logging.INFO, "dgdeploy")
    workflows.train(recipe, overrides=overrides)

    assert clock.estimates == [pytest.approx(expected_seconds, rel=0.01)]
    assert clock.step_count == expected_step_count
    assert caplog.text.index("Estimated time: about") < caplog.text.index("Epoch 2/3")


def test_estimate_with_extra_steps_leaves_weights_unchanged(recipe, caplog, monkeypatch):
    monkeypatch.setattr("dgdeploy.training.schedule._MIN_IMAGE_SIDE", 32)
    overrides = ["model.size=64", "train.initial_size_fraction=0.5", "train.epochs=1"]
    overrides += ["train.batch_size=12"]
    caplog.set_level(logging.WARNING, "dgdeploy")
    expected = workflows.train(recipe, overrides=overrides).result.checkpoint_sha256

    caplog.set_level(logging.INFO, "dgdeploy")
    assert workflows.train(recipe, overrides=overrides).result.checkpoint_sha256 == expected
    assert caplog.text.count("Estimated time: about") == 1


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0.2, "1 second"), (89, "89 seconds"), (91, "2 minutes"), (5400, "1.5 hours")],
)
def test_format_duration_selects_unit(seconds, expected):
    assert format_duration(seconds) == expected
