import numpy as np
import pytest
from msgspec.structs import replace

from dgdeploy.artifacts.run_metadata import EpochMetrics
from dgdeploy.config.schema import AdaptConfig, DataConfig, ModelConfig, Recipe, TrainConfig
from dgdeploy.training.early_stopping import (
    compute_min_step_count,
    has_converged,
    should_stop_early,
)
from dgdeploy.training.schedule import Schedule


def make_schedule(image_count=480, adapt=None, **train_keys):
    defaults = {"epochs": 20, "swa_start_fraction": 0.3, "initial_size_fraction": 1}
    train = TrainConfig(**defaults | train_keys, batch_size=48)
    recipe = Recipe(DataConfig("unused"), ModelConfig("resnet18"), adapt=adapt, train=train)
    return Schedule(recipe, image_count)


def draw_schedule(rng):
    return make_schedule(
        int(rng.integers(10, 500)),
        epochs=int(rng.integers(1, 45)),
        swa_start_fraction=rng.uniform(),
        initial_size_fraction=rng.choice([0.5, 1]),
    )


def make_epochs(numbers, accuracies=0.9, losses=0.5):
    columns = np.broadcast_arrays(numbers, accuracies, losses)
    return [
        EpochMetrics(int(number), {"class": loss, "other": 0.1}, accuracy, 1)
        for number, accuracy, loss in zip(*columns, strict=True)
    ]


def find_stop_epoch(schedule, epochs):
    for epoch_count, metrics in enumerate(epochs, 1):
        if should_stop_early(schedule, epochs[:epoch_count]):
            return metrics.epoch
    return None


@pytest.mark.parametrize(
    ("options", "expected_epoch"),
    [
        ({}, 14),
        ({"initial_size_fraction": 0.6}, 18),
        ({"swa_start_fraction": 1}, None),
        ({"early_stopping": False}, None),
        ({"epochs": 4}, None),
    ],
)
def test_should_stop_early_on_constant_metrics(options, expected_epoch):
    schedule = make_schedule(**options)
    assert find_stop_epoch(schedule, make_epochs(schedule.validated_epochs)) == expected_epoch


def test_compute_min_step_count_is_whole_run_for_adaptation():
    schedule = make_schedule(adapt=AdaptConfig("unused"))
    assert compute_min_step_count(schedule) == schedule.steps


@pytest.mark.parametrize(
    ("accuracies", "losses", "expected"),
    [
        ([0.9, 0.9, 0.9], 0.5, False),
        ([0.9, 0.901, 0.88, 0.9], 0.5, True),
        ([0.9, 0.91, 0.9, 0.9], 0.5, False),
        ([0.95, 0.8, 0.85, 0.9, 0.94], 0.5, True),
        ([1, 1, 1, 1], [0.6, 0.57, 0.54, 0.51], False),
        ([1, 1, 1, 1], [0.54, 0.53, 0.52, 0.51], True),
    ],
)
def test_has_converged_needs_plateau_in_accuracy_and_every_loss(accuracies, losses, expected):
    assert has_converged(make_epochs(range(1, len(accuracies) + 1), accuracies, losses)) == expected


def test_should_stop_early_keeps_half_of_averaged_full_size_steps():
    rng = np.random.default_rng(0)
    stop_count = 0
    for _ in range(60):
        schedule = draw_schedule(rng)
        stop_epoch = find_stop_epoch(schedule, make_epochs(schedule.validated_epochs))
        if stop_epoch is None:
            continue
        stop_count += 1
        is_counted = [
            schedule.count_averaged_steps(step) > 0 and schedule.get_image_shape(step) == (224, 224)
            for step in range(schedule.steps)
        ]
        assert stop_epoch < schedule.epochs
        assert 0 < sum(is_counted) <= 2 * sum(is_counted[: stop_epoch * schedule.steps_per_epoch])
    assert stop_count > 20


def test_should_stop_early_is_false_while_any_metric_improves():
    rng = np.random.default_rng(1)
    for _ in range(60):
        schedule = draw_schedule(rng)
        numbers = schedule.validated_epochs
        progress = rng.uniform(0.02, 0.05, len(numbers)).cumsum()
        assert find_stop_epoch(schedule, make_epochs(numbers, accuracies=progress)) is None
        assert find_stop_epoch(schedule, make_epochs(numbers, losses=2 - progress)) is None


def test_should_stop_early_ignores_held_out_accuracy_and_speed():
    rng = np.random.default_rng(2)
    schedule = make_schedule()
    stop_epochs = set()
    for _ in range(60):
        epochs = make_epochs(range(1, 21), rng.normal(0.9, 0.02, 20), rng.normal(0.5, 0.05, 20))
        changed_epochs = [
            replace(metrics, held_out=rng.uniform(), images_per_second=rng.uniform())
            for metrics in epochs
        ]
        stop_epoch = find_stop_epoch(schedule, epochs)
        assert find_stop_epoch(schedule, changed_epochs) == stop_epoch
        stop_epochs.add(stop_epoch)
    assert len(stop_epochs) > 2
