"""The expected duration of a run, from a few timed operations. Timing changes no weight."""

import copy
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from dgdeploy.formatting import format_count
from dgdeploy.training.device import DeviceContext
from dgdeploy.training.early_stopping import compute_min_step_count
from dgdeploy.training.finalize import MAX_CORRUPTED_IMAGE_COUNT
from dgdeploy.training.image_cache import ImageCache
from dgdeploy.training.models.bn_folding import list_batchnorms
from dgdeploy.training.schedule import Schedule
from dgdeploy.training.trainer import Trainer
from dgdeploy.training.validation import BN_STATISTICS_BATCH_COUNT, VALIDATION_BATCH_SIZE
from dgdeploy.training.weight_interpolation import MAX_VALIDATION_DROPS

logger = logging.getLogger(__name__)

_EXTRA_CALL_COUNT = 2  # the first call also allocates memory and selects kernels
_OWN_STEP_COUNT = 5
_HEAD_ONLY_STEP_COST = 0.4  # relative to a step that also has the backbone's backward pass
_BYTES_PER_GB = 1e9


class Timings(NamedTuple):
    """The seconds that each operation of a run takes."""

    step: float
    """One step that trains the backbone at the model's size."""
    decode: float
    """Reading and decoding one image."""
    validation: float
    """Inference on one image, in the training precision."""
    scoring: float
    """Inference on one image, in fp32."""
    bn_statistics: float
    """Recomputing the BatchNorm statistics on one image. 0 if there are none to recompute."""


class TimeEstimator:
    """Logs the expected duration of a run, once, at its start.

    If the run's first steps are like its last, they are timed. Smaller images or a frozen backbone
    say little about the later steps, so then two extra steps are timed and undone.

    Args:
        trainer: The trainer, with the state of `start_epoch`. Every process creates an estimator.
        start_epoch: The number of completed epochs.
    """

    def __init__(self, trainer: Trainer, start_epoch: int) -> None:
        self._trainer = trainer
        self._start_epoch = start_epoch
        self._step_durations: list[float] = []
        self._timed_step_count = 0
        # All processes must run the same steps, but only the main process logs.
        if not trainer.distributed.broadcast_object(logger.isEnabledFor(logging.INFO)):
            return
        schedule = trainer.schedule
        start_step = start_epoch * schedule.steps_per_epoch
        if _get_step_cost(schedule, start_step) == 1:
            self._timed_step_count = min(_OWN_STEP_COUNT, schedule.steps - start_step)
        else:
            self._log_estimate(measure_step_time(trainer))

    @contextmanager
    def observe_step(self) -> Iterator[None]:
        """Time the enclosed step if the estimate needs it. Only a timed step synchronizes."""
        if len(self._step_durations) == self._timed_step_count:
            yield
            return
        start_time = time.perf_counter()
        yield
        _synchronize_device(self._trainer.device_context)
        self._step_durations.append(time.perf_counter() - start_time)
        if len(self._step_durations) == self._timed_step_count:
            self._log_estimate(statistics.median_low(self._step_durations))

    def _log_estimate(self, step_seconds: float) -> None:
        schedule = self._trainer.schedule
        images = self._trainer.images
        seconds = estimate_run_seconds(
            measure_timings(self._trainer, step_seconds),
            schedule,
            len(images.validation.index),
            len(images.held_out.index),
            self._start_epoch,
        )
        epoch_count = format_count(schedule.epochs - self._start_epoch, "epoch")
        message = (
            f"Estimated time: about {format_duration(seconds)} for {epoch_count}, with validation "
            "and scoring"
        )
        if compute_min_step_count(schedule) <= schedule.steps - schedule.steps_per_epoch:
            message += ", or less if the run stops early"
        logger.info(message)


def estimate_run_seconds(
    timings: Timings,
    schedule: Schedule,
    validation_count: int,
    held_out_count: int,
    start_epoch: int = 0,
) -> float:
    """Return the expected seconds of a run that does not stop early, including its final scoring.

    Args:
        timings: The seconds of each operation.
        schedule: The run's schedule.
        validation_count: The number of source validation images.
        held_out_count: The number of held-out images.
        start_epoch: The number of completed epochs, which are not counted.
    """
    recipe = schedule.recipe
    steps = range(start_epoch * schedule.steps_per_epoch, schedule.steps)
    training_seconds = timings.step * sum(_get_step_cost(schedule, step) for step in steps)

    validation_pass_count = sum(epoch > start_epoch for epoch in schedule.validated_epochs)
    images_per_pass = validation_count + (held_out_count if recipe.train.oracle else 0)
    validated_count = validation_pass_count * images_per_pass
    if recipe.interpolates_weights:
        validated_count += len(MAX_VALIDATION_DROPS) * validation_count
    bn_batch_count = min(len(steps), BN_STATISTICS_BATCH_COUNT * validation_pass_count)
    validation_seconds = (
        timings.validation * validated_count
        + timings.bn_statistics * bn_batch_count * recipe.train.batch_size
    )

    corrupted_count = 0 if held_out_count else min(validation_count, MAX_CORRUPTED_IMAGE_COUNT)
    scored_count = validation_count + held_out_count + corrupted_count

    # A cached image is decoded once, and any other at each use. Scoring has no cache.
    distinct_count = schedule.image_count + images_per_pass
    cache_capacity = recipe.train.cache_gb * _BYTES_PER_GB / (3 * math.prod(recipe.model.shape))
    cached_fraction = min(1, cache_capacity / distinct_count)
    use_count = len(steps) * recipe.train.batch_size + validated_count
    decoded_count = (
        cached_fraction * min(distinct_count, use_count)
        + (1 - cached_fraction) * use_count
        + scored_count
    )
    return (
        training_seconds
        + validation_seconds
        + timings.scoring * scored_count
        + timings.decode * decoded_count
    )


def measure_step_time(trainer: Trainer) -> float:
    """Return the seconds that a step at full image size takes, and restore the trainer's state."""
    ((indices, pixels),) = trainer.load_batches(trainer.sample_epoch_indices(0)[:1])
    state = copy.deepcopy(trainer.train_step.state_dict())
    with trainer.device_context.apply_settings():
        run_last_step = partial(trainer.step, trainer.schedule.steps - 1, indices, pixels)
        seconds = _measure_call(run_last_step, trainer.device_context)
    trainer.train_step.load_state_dict(state)
    return seconds


def measure_timings(trainer: Trainer, step_seconds: float) -> Timings:
    """Time decoding and inference on one validation batch."""
    validation = trainer.images.validation
    images = ImageCache(validation.index, validation.preprocess_config)  # it caches no image
    image_count = min(VALIDATION_BATCH_SIZE, len(images.index))
    start_time = time.perf_counter()
    pixels = images[np.linspace(0, len(images.index) - 1, image_count).astype(np.int64)]
    decode_seconds = (time.perf_counter() - start_time) / image_count

    model = trainer.train_step.swa_model
    inference_seconds = {}
    for precision in {trainer.device_context.precision, "fp32"}:
        context = DeviceContext(trainer.device_context.device, precision)
        with context.apply_settings():
            seconds = _measure_call(partial(model.predict_logits, pixels, context), context)
        inference_seconds[precision] = seconds / image_count

    recipe = trainer.recipe
    freezes_batchnorm = recipe.model.pretrained and recipe.train.frozen_batchnorm
    updates_batchnorm = bool(list_batchnorms(model)) and not freezes_batchnorm
    return Timings(
        step=step_seconds,
        decode=decode_seconds,
        validation=inference_seconds[trainer.device_context.precision],
        scoring=inference_seconds["fp32"],
        bn_statistics=inference_seconds["fp32"] if updates_batchnorm else 0,
    )


def format_duration(seconds: float) -> str:
    """Return `seconds` rounded to seconds, minutes or hours, with the unit."""
    if seconds < 90:
        return format_count(math.ceil(seconds), "second")
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:.1f} hours"


def _get_step_cost(schedule: Schedule, step: int) -> float:
    """Return the duration of `step` as a fraction of `Timings.step`."""
    cost = math.prod(schedule.get_image_shape(step)) / math.prod(schedule.recipe.model.shape)
    return _HEAD_ONLY_STEP_COST * cost if schedule.is_head_only(step) else cost


def _measure_call(function: Callable[[], object], device_context: DeviceContext) -> float:
    durations = []
    for _ in range(_EXTRA_CALL_COUNT):
        start_time = time.perf_counter()
        function()
        _synchronize_device(device_context)
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def _synchronize_device(device_context: DeviceContext) -> None:
    if device_context.device.type == "cuda":
        torch.cuda.synchronize(device_context.device)
