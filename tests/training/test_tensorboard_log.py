import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dgdeploy import workflows
from dgdeploy.artifacts.run_metadata import EpochMetrics
from dgdeploy.training.tensorboard_log import open_tensorboard_log


def read_scalars(directory):
    """Return each tag's steps and values, as TensorBoard shows them."""
    accumulator = EventAccumulator(str(directory)).Reload()
    return {
        tag: [(event.step, event.value) for event in accumulator.Scalars(tag)]
        for tag in accumulator.Tags()["scalars"]
    }


def write_epochs(start_epoch, accuracies):
    with open_tensorboard_log(Path("events"), start_epoch) as write_metrics:
        for epoch, accuracy in enumerate(accuracies, start_epoch + 1):
            write_metrics(EpochMetrics(epoch, {"class": 1}, accuracy, 100))


def test_train_writes_metrics_for_tensorboard(recipe):
    run = workflows.train(recipe, overrides=["model.backbone=pixel_mlp", "train.oracle=true"])
    scalars = read_scalars(run.directory / "tensorboard")
    for index, metrics in enumerate(run.load_epochs()):
        expected_values = {
            "loss/class": metrics.losses["class"],
            "accuracy/source_validation": metrics.validation,
            "accuracy/held_out": metrics.held_out,
            "speed/images_per_second": metrics.images_per_second,
        }
        assert {tag: points[index] for tag, points in scalars.items()} == {
            tag: (metrics.epoch, pytest.approx(value)) for tag, value in expected_values.items()
        }


def test_open_tensorboard_log_discards_epochs_that_are_trained_again():
    write_epochs(0, [0.125, 0.25, 0.375])
    (first_file,) = Path("events").iterdir()
    # Files are read in the order of their names, which have a time stamp in whole seconds.
    first_file.rename("events/events.out.tfevents.0")
    write_epochs(1, [0.5])
    assert read_scalars("events")["accuracy/source_validation"] == [(1, 0.125), (2, 0.5)]


@pytest.mark.parametrize(
    ("missing_module", "warning_count"), [("tensorboard", 0), ("torch.utils.tensorboard", 1)]
)
def test_open_tensorboard_log_writes_nothing_if_tensorboard_is_absent_or_broken(
    monkeypatch, caplog, missing_module, warning_count
):
    monkeypatch.setitem(sys.modules, missing_module, None)
    write_epochs(0, [0.5])
    assert not Path("events").exists()
    assert len(caplog.records) == warning_count
