"""The loop over a run's epochs, for every method and device: train, validate, save and stop."""

import copy
import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from dgdeploy.artifacts.run import Run
from dgdeploy.artifacts.run_metadata import EpochMetrics
from dgdeploy.errors import DgdeployError
from dgdeploy.training.checkpoint import StateDict
from dgdeploy.training.early_stopping import should_stop_early
from dgdeploy.training.models.classifier import TrainingModel
from dgdeploy.training.selection import select_epoch
from dgdeploy.training.state import TrainingState, load_training_state, save_training_state
from dgdeploy.training.tensorboard_log import MetricsWriter, discard_metrics, open_tensorboard_log
from dgdeploy.training.time_estimate import TimeEstimator
from dgdeploy.training.trainer import Trainer
from dgdeploy.training.validation import (
    BN_STATISTICS_BATCH_COUNT,
    compute_oracle_accuracy,
    compute_validation_accuracy,
)
from dgdeploy.utils.progress import progress_bar

logger = logging.getLogger(__name__)

EpochCallback = Callable[[EpochMetrics], bool | None]
"""Receives each validated epoch's metrics, and returns True to stop training."""

_MIN_SAVE_INTERVAL_SECONDS = 20
_LOSS_CHECK_INTERVAL_STEPS = 50  # a check synchronizes with the GPU


def fit_model(
    trainer: Trainer, run: Run, callback: EpochCallback | None = None
) -> tuple[TrainingModel, list[EpochMetrics]]:
    """Train until the last epoch or an early stop, from the saved state of `run` if it has one.

    Args:
        trainer: The model and its data.
        run: The run that receives the metrics and the state.
        callback: Called in the main process after each validated epoch.

    Returns:
        The averaged model of the selected epoch, and the metrics of each validated epoch.

    Raises:
        DgdeployError: If a loss is not finite, or a file cannot be read or written.
    """
    loop = _TrainingLoop(trainer, run, callback)
    if not loop.is_finished:
        with trainer.device_context.apply_settings():
            loop.train_to_end()
    model = trainer.train_step.swa_model
    model.load_state_dict(loop.best_weights)
    return model, loop.epochs


class _TrainingLoop:
    def __init__(self, trainer: Trainer, run: Run, callback: EpochCallback | None) -> None:
        self.epochs: list[EpochMetrics] = []
        self.best_weights: StateDict = {}
        self._trainer = trainer
        self._run = run
        self._callback = callback
        self._last_save_time = -math.inf
        if run.training_state_path.exists():
            self.epochs, self.best_weights, step_state = load_training_state(run)
            trainer.train_step.load_state_dict(step_state)
            logger.info(f"Resuming after epoch {self._completed_epoch_count}")
            if trainer.distributed.is_main_process:
                run.write_epochs(self.epochs)  # the file may have later epochs than the state

    @property
    def is_finished(self) -> bool:
        if self._completed_epoch_count == self._trainer.schedule.epochs:
            return True
        return bool(self.epochs and self.epochs[-1].stop_reason)

    @property
    def _completed_epoch_count(self) -> int:
        return self.epochs[-1].epoch if self.epochs else 0

    def train_to_end(self) -> None:
        trainer = self._trainer
        estimator = TimeEstimator(trainer, self._completed_epoch_count)
        with self._open_metrics_writer() as write_metrics:
            while not self.is_finished:
                end_epoch = trainer.schedule.validated_epochs[len(self.epochs)]
                metrics = _train_epochs(trainer, self._completed_epoch_count, end_epoch, estimator)
                self._add_epoch(metrics)
                write_metrics(metrics)
                self._run_callback()

    def _open_metrics_writer(self) -> AbstractContextManager[MetricsWriter]:
        if not self._trainer.distributed.is_main_process:
            return nullcontext(discard_metrics)
        return open_tensorboard_log(self._run.tensorboard_directory, self._completed_epoch_count)

    def _add_epoch(self, metrics: EpochMetrics) -> None:
        trainer = self._trainer
        self.epochs.append(metrics)
        if select_epoch(trainer.recipe, self.epochs) is metrics:
            self.best_weights = copy.deepcopy(trainer.train_step.swa_model.state_dict())
        if trainer.distributed.broadcast_object(should_stop_early(trainer.schedule, self.epochs)):
            self.epochs[-1] = replace(metrics, stop_reason="converged")
            logger.info("Stopping early: source validation and the losses have converged.")
        self._save_progress()

    def _run_callback(self) -> None:
        distributed = self._trainer.distributed
        requests_stop = False
        if self._callback and distributed.is_main_process:
            result = self._callback(copy.deepcopy(self.epochs[-1]))
            # Only a boolean counts: a callback that ends in `file.write` returns a byte count.
            requests_stop = isinstance(result, bool | np.bool_) and bool(result)
        if distributed.broadcast_object(requests_stop) and not self.is_finished:
            self.epochs[-1] = replace(self.epochs[-1], stop_reason="callback")
            logger.info("Stopping early: the callback returned True.")
            self._save_progress()

    def _save_progress(self) -> None:
        """Write the metrics, and the state if the save interval has passed or the run stops."""
        if not self._trainer.distributed.is_main_process:
            return
        self._run.write_epochs(self.epochs)
        is_due = time.monotonic() - self._last_save_time > _MIN_SAVE_INTERVAL_SECONDS
        if is_due or self.epochs[-1].stop_reason:
            step_state = self._trainer.train_step.state_dict()
            state = TrainingState(self.epochs, self.best_weights, step_state)
            save_training_state(self._run, state)
            self._last_save_time = time.monotonic()


def _train_epochs(
    trainer: Trainer, start_epoch: int, end_epoch: int, estimator: TimeEstimator
) -> EpochMetrics:
    """Train from the end of `start_epoch` to the end of `end_epoch`, and validate."""
    schedule = trainer.schedule
    batches = np.concatenate(
        [trainer.sample_epoch_indices(epoch) for epoch in range(start_epoch, end_epoch)]
    )
    start_step = start_epoch * schedule.steps_per_epoch
    title = f"Epoch {end_epoch}/{schedule.epochs}"
    loss_sums: dict[str, Tensor] = {}
    start_time = time.perf_counter()
    with progress_bar(title, schedule.steps, start_step) as advance:
        for step, (indices, pixels) in enumerate(trainer.load_batches(batches), start_step):
            with estimator.observe_step():
                step_losses = trainer.step(step, indices, pixels)
            for name, loss in step_losses.items():
                loss_sums[name] = loss_sums.get(name, 0) + loss
            if step % _LOSS_CHECK_INTERVAL_STEPS == 0:
                _check_losses_finite(loss_sums, end_epoch)
            advance(1)
    _check_losses_finite(loss_sums, end_epoch)
    losses = {name: float(loss_sum) / len(batches) for name, loss_sum in loss_sums.items()}
    images_per_second = batches.size / (time.perf_counter() - start_time)

    trainer.train_step.update_bn_statistics(
        trainer.images.train[indices] for indices in batches[:BN_STATISTICS_BATCH_COUNT]
    )
    accuracy = compute_validation_accuracy(trainer)
    oracle_accuracy = compute_oracle_accuracy(trainer)
    logger.info(
        f"{title}  loss {sum(losses.values()):.3f}  validation {accuracy:.1%}  "
        f"{images_per_second:,.0f} images/s"
    )
    return EpochMetrics(end_epoch, losses, accuracy, images_per_second, oracle_accuracy)


def _check_losses_finite(losses: dict[str, Tensor], epoch: int) -> None:
    for name, loss in losses.items():
        if not math.isfinite(loss):
            raise DgdeployError(
                f"The {name} loss is not finite in epoch {epoch}. The last saved state is kept. "
                "Train again with a lower train.learning_rate, or with train.precision = 'fp32'."
            )
