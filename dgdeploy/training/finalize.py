"""The last stage of a run: writing its reference logits, accuracies and result."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from dgdeploy import __version__
from dgdeploy.array_types import FloatArray, ImageArray, IndexArray
from dgdeploy.artifacts.reference_file import write_reference
from dgdeploy.artifacts.run import Run
from dgdeploy.artifacts.run_metadata import EarlyStop, EpochMetrics, TrainingResult
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.loader import (
    EVAL_BATCH_SIZE,
    iter_corrupted_batches,
    iter_image_batches,
    sample_stratified,
)
from dgdeploy.data.metrics import score_domains
from dgdeploy.data.split import Split
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.postprocess import decide_classes
from dgdeploy.training.batch import ModelDimensions
from dgdeploy.training.builder import TrainingSetup, build_image_caches
from dgdeploy.training.checkpoint import extract_prefix, save_tensors
from dgdeploy.training.device import DeviceContext
from dgdeploy.training.models.classifier import TrainingModel
from dgdeploy.training.schedule import Schedule
from dgdeploy.training.selection import select_epoch
from dgdeploy.training.state import load_training_state
from dgdeploy.training.train_step import PRETRAINED_WEIGHTS_PREFIX
from dgdeploy.training.validation import score_validation_images
from dgdeploy.training.weight_interpolation import interpolate_weights
from dgdeploy.utils import filesystem
from dgdeploy.utils.progress import progress_bar

LogitsFunction = Callable[[ImageArray], FloatArray]
"""Maps a uint8 NHWC batch to float32 logits."""

MAX_CORRUPTED_IMAGE_COUNT = 2000


def finish_run(
    run: Run,
    split: Split,
    compute_logits: LogitsFunction,
    *,
    hardware_description: str,
    start_time: float,
    selected_epoch: int = 0,
    oracle_accuracy: float | None = None,
    early_stop: EarlyStop | None = None,
    pretrained_fraction: float = 0,
) -> None:
    """Score a run whose checkpoint is written, and mark it as finished.

    Args:
        run: The run.
        split: Its data.
        compute_logits: Its model.
        hardware_description: The device and precision of training, for the result.
        start_time: When the run started, by `time.monotonic`.
        selected_epoch: The epoch of the checkpoint, or 0 for an imported model.
        oracle_accuracy: The best held-out accuracy of any epoch, if `train.oracle` is set.
        early_stop: Why and when training ended, if that was before its last epoch.
        pretrained_fraction: The result of `interpolate_weights`.

    Raises:
        DgdeployError: If a logit is not finite, or a file cannot be read or written.
    """
    evaluation = split.evaluation
    preprocess_config = run.metadata.pixels
    held_out = run.recipe.data.held_out
    images = iter_image_batches(evaluation, preprocess_config, EVAL_BATCH_SIZE)
    predictions = _write_reference_logits(
        run.reference_path, evaluation, map(compute_logits, images), "Scoring each domain"
    )
    if not held_out:
        originals = sample_stratified(evaluation, MAX_CORRUPTED_IMAGE_COUNT)
        copies = iter_corrupted_batches(originals, preprocess_config, EVAL_BATCH_SIZE)
        _write_reference_logits(
            run.corrupted_reference_path,
            originals,
            map(compute_logits, copies),
            "Scoring corrupted copies",
        )
    result = TrainingResult(
        selected_epoch=selected_epoch,
        checkpoint_sha256=filesystem.compute_file_sha256(run.checkpoint),
        domains=score_domains(evaluation, predictions, held_out),
        seconds=round(time.monotonic() - start_time, 1),
        hardware=hardware_description,
        versions={"dgdeploy": __version__} | {name: version(name) for name in ("torch", "timm")},
        oracle_accuracy=oracle_accuracy,
        early_stop=early_stop,
        pretrained_fraction=pretrained_fraction,
    )
    run.store_result(result, evaluation.root)


def _write_reference_logits(
    path: Path, index: DatasetIndex, batches: Iterable[FloatArray], title: str
) -> IndexArray:
    """Stream `batches` of logits to `path`, and return the predicted classes."""
    predictions = []

    def iter_checked_logits() -> Iterator[FloatArray]:
        for logits in batches:
            if not np.isfinite(logits).all():
                raise DgdeployError(
                    "The model's output is not finite. Train with a lower learning rate."
                )
            predictions.append(decide_classes(logits))
            advance(len(logits))
            yield logits

    with (
        filesystem.atomic_write_path(path) as temp_path,
        progress_bar(title, len(index)) as advance,
    ):
        write_reference(temp_path, index.file_hash, len(index.classes), iter_checked_logits())
    return np.concatenate(predictions)


def store_model(
    model: TrainingModel,
    epochs: list[EpochMetrics],
    run: Run,
    split: Split,
    device_context: DeviceContext,
    start_time: float,
    pretrained_fraction: float = 0,
) -> None:
    """Save the results of `fit_model` as the checkpoint of `run`, and finish the run."""
    save_tensors(run.checkpoint, model.state_dict())
    held_out_accuracies = [epoch.held_out for epoch in epochs if epoch.held_out is not None]
    early_stop = None
    if reason := epochs[-1].stop_reason:
        planned_epochs = Schedule(run.recipe, len(split.train)).epochs
        early_stop = EarlyStop(reason, epochs[-1].epoch, planned_epochs)
    finish_run(
        run,
        split,
        partial(model.predict_logits, device_context=DeviceContext(device_context.device, "fp32")),
        hardware_description=str(device_context),
        start_time=start_time,
        selected_epoch=select_epoch(run.recipe, epochs).epoch,
        oracle_accuracy=max(held_out_accuracies, default=None),
        early_stop=early_stop,
        pretrained_fraction=pretrained_fraction,
    )


def store_saved_model(run: Run, setup: TrainingSetup, start_time: float) -> None:
    """Finish an interrupted run with the best epoch in its saved state, and train no further.

    It needs neither the training images' pixels, nor the run's teacher or parent.

    Raises:
        DgdeployError: If the run has no saved state, or a file cannot be read or written.
    """
    if not run.training_state_path.exists():
        raise DgdeployError(
            f"The run in {run.directory} has no saved epoch to finish from. Continue it with "
            "--resume, without --finish."
        )
    split, device_context = setup.split, setup.device_context
    epochs, best_weights, step_state = load_training_state(run)
    is_complete = epochs[-1].epoch == Schedule(run.recipe, len(split.train)).epochs
    if not is_complete and not epochs[-1].stop_reason:
        epochs[-1] = replace(epochs[-1], stop_reason="interrupted")
    model = TrainingModel(run.recipe, ModelDimensions.from_index(split.train), pretrained=False)
    model.load_state_dict(best_weights)
    model.to(device_context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    model.requires_grad_(False)
    validation_images = build_image_caches(setup).validation
    pretrained_fraction = interpolate_weights(
        model.backbone,
        extract_prefix(PRETRAINED_WEIGHTS_PREFIX, step_state),
        run.recipe.train.pretrained_fraction,
        select_epoch(run.recipe, epochs).validation,
        partial(score_validation_images, model, validation_images, run.recipe, device_context),
    )
    run.write_epochs(epochs)
    store_model(model, epochs, run, split, device_context, start_time, pretrained_fraction)


def copy_run(run: Run, split: Split, directory: Path | None) -> Run:
    """Return a new finished run with the weights and results of `run`, but no model files.

    Args:
        run: A finished run.
        split: Its split, with the directory in which the images are now.
        directory: A new or empty directory, or None for one under `runs/`.
    """
    if directory and Run(directory).is_started:  # `--resume` after the copy was made
        existing_result = Run(directory).metadata.result
        if existing_result and existing_result.checkpoint_sha256 == run.checkpoint_sha256:
            return Run(directory)
    copy = Run.create_in_directory(
        run.recipe, split, run.metadata.pixels, directory, run.metadata.imported
    )
    with copy.acquire_lock():
        for path in (run.verify_checkpoint(), run.reference_path, run.corrupted_reference_path):
            if path.exists():
                with filesystem.atomic_write_path(copy.directory / path.name) as temp_path:
                    shutil.copyfile(path, temp_path)
        if not run.metadata.imported:
            copy.write_epochs(run.load_epochs())
        copy.store_result(run.result, split.index.root.resolve())
    return copy
