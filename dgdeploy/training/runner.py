"""The life cycle of a training run: create or resume, lock, train and finalize."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from dgdeploy.artifacts.run import Run, check_directory_unused
from dgdeploy.config.loader import with_held_out
from dgdeploy.config.schema import Recipe
from dgdeploy.data.builder import build_preprocess_config, read_split
from dgdeploy.data.split import Split
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_truncated_list
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.training.builder import TrainingSetup, build_trainer
from dgdeploy.training.defaults import resolve_defaults
from dgdeploy.training.device import select_device
from dgdeploy.training.distributed import init_distributed
from dgdeploy.training.finalize import store_model, store_saved_model
from dgdeploy.training.loop import EpochCallback, fit_model
from dgdeploy.training.models.backbones import get_pretrained_config
from dgdeploy.training.resume import read_unsplit_index, restore_recipe, restore_split
from dgdeploy.training.selection import select_epoch
from dgdeploy.training.stripping import check_exportable
from dgdeploy.training.trainer import Trainer
from dgdeploy.training.validation import compute_validation_accuracy
from dgdeploy.training.weight_interpolation import interpolate_weights

logger = logging.getLogger(__name__)

TrainerFactory = Callable[[TrainingSetup], Trainer]


class CommandHints(NamedTuple):
    """How a command's messages tell the user to resume a run, start a new one, or finish one."""

    resume: str = "repeat the command with --resume"
    restart: str = "leave out --resume to start a new run"
    finish: str | None = None
    """None if the command cannot finish an interrupted run."""


_DEFAULT_HINTS = CommandHints()


def train_split(
    recipe: Recipe,
    split: Split | None,
    output_directory: Path | None,
    *,
    resume: bool,
    latest: bool,
    default_keys: Collection[str] = (),
    hints: CommandHints = _DEFAULT_HINTS,
    trainer_factory: TrainerFactory = build_trainer,
    preprocess_config: PreprocessConfig | None = None,
    finish: bool = False,
    callback: EpochCallback | None = None,
) -> Run:
    """Train a run to the end, and return it. A resumed run keeps its stored split.

    Args:
        recipe: The training configuration.
        split: The data. If None, it is read from `recipe.data`.
        output_directory: The run's directory. If None, a new one under `runs/`, or with `resume`
            that of the latest run.
        resume: Whether to continue a started run. A finished run is returned unchanged.
        latest: Whether to make the run the latest.
        default_keys: The recipe keys that the user left at their defaults.
        hints: The advice in error messages.
        trainer_factory: Builds the trainer, before a new run's directory is created. On resuming,
            it receives the stored split, whose images may be in another order than in `split`.
        preprocess_config: A new run's preprocessing. By default, it is derived from the recipe
            and the images.
        finish: Whether to finish a started run from its best saved epoch, instead of training it.
            It implies `resume`, but never starts a run.
        callback: See `fit_model`.

    Raises:
        DgdeployError: If the recipe or data is invalid or differs from the resumed run's, the
            directory is in use, or training fails.
    """
    get_pretrained_config(recipe.model.backbone)  # rejects an unknown name before reading data
    recipe = resolve_defaults(recipe)
    device_context = select_device(recipe.train)
    with device_context.apply_settings(), init_distributed(device_context.device) as distributed:
        run = None
        if finish:
            run = Run.open_directory(output_directory)
        elif resume:
            run = _find_resumable_run(output_directory)
        if run:
            index = split.index if split else read_unsplit_index(recipe.data)
            split = restore_split(run, index, hints.restart)
            recipe = restore_recipe(run, recipe, split, default_keys, hints.restart)
            preprocess_config = run.metadata.pixels
        else:
            if output_directory:
                check_directory_unused(output_directory)
            split = split or read_split(recipe.data)
            recipe = with_held_out(recipe, split.list_held_out_domains())
            preprocess_config = preprocess_config or build_preprocess_config(recipe, split)

        makes_latest = latest and distributed.is_main_process
        if run and run.metadata.result:
            logger.info(f"The run in {run.directory} is already finished.")
        else:
            start_time = time.monotonic()
            state_path = run.training_state_path if run else None
            setup = TrainingSetup(
                recipe, split, preprocess_config, device_context, distributed, state_path
            )
            trainer = None
            if not (run and finish):
                trainer = trainer_factory(setup)
                run = run or _create_run(setup, trainer, output_directory)
            lock = run.acquire_lock() if distributed.is_main_process else nullcontext()
            with lock, _add_resume_hint(run, hints):
                if makes_latest:
                    run.make_latest()
                if run.metadata.result:
                    logger.info(f"Another process has finished the run in {run.directory}.")
                elif trainer:
                    _train_and_store(trainer, run, split, start_time, callback)
                elif distributed.is_main_process:
                    store_saved_model(run, setup, start_time)
            distributed.broadcast_object(None)  # wait until the main process has stored the result
            run.reload_metadata()
        if makes_latest:
            run.make_latest()
    return run


def _find_resumable_run(directory: Path | None) -> Run | None:
    """Return the run in `directory` if it has one, or the latest run if `directory` is None."""
    if directory and not Run(directory).is_started:
        return None
    return Run.open_directory(directory)


def _create_run(setup: TrainingSetup, trainer: Trainer, directory: Path | None) -> Run:
    check_exportable(trainer.train_step.swa_model, setup.preprocess_config)
    run_directory = None
    if setup.distributed.is_main_process:
        run = Run.create_in_directory(setup.recipe, setup.split, setup.preprocess_config, directory)
        run_directory = run.directory
    run_directory = setup.distributed.broadcast_object(run_directory)
    assert run_directory
    return Run(run_directory)


def _train_and_store(
    trainer: Trainer, run: Run, split: Split, start_time: float, callback: EpochCallback | None
) -> None:
    index = trainer.images.train.index
    logger.info(
        f"Training {trainer.recipe.model.backbone} with {trainer.recipe.display_name} on "
        f"{len(index):,} images of {format_truncated_list(index.list_present_domains())}\n"
        f"Hardware: {trainer.device_context}\nRun: {run.directory}"
    )
    model, epochs = fit_model(trainer, run, callback)
    pretrained_fraction = interpolate_weights(
        model.backbone,
        trainer.train_step.pretrained_weights,
        trainer.recipe.train.pretrained_fraction,
        select_epoch(trainer.recipe, epochs).validation,
        partial(compute_validation_accuracy, trainer),
    )
    if trainer.distributed.is_main_process:
        store_model(
            model, epochs, run, split, trainer.device_context, start_time, pretrained_fraction
        )


@contextmanager
def _add_resume_hint(run: Run, hints: CommandHints) -> Iterator[None]:
    """Tell the user how to resume after a failure that the recipe did not cause."""
    try:
        yield
    except KeyboardInterrupt:
        logger.info(f"Interrupted. {_format_resume_hint(run, hints)}")
        raise
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise DgdeployError(
            f"Out of memory. Free some, or lower train.cache_gb. {_format_resume_hint(run, hints)} "
            "A lower train.batch_size or model.size needs a new run."
        ) from error
    except DgdeployError as error:
        if error.__cause__ is None:  # only an error from a file or a worker has a cause
            raise
        raise DgdeployError(f"{error} {_format_resume_hint(run, hints)}") from error


def _format_resume_hint(run: Run, hints: CommandHints) -> str:
    advice = hints.resume
    if hints.finish and run.training_state_path.exists():
        advice += f", or {hints.finish}"
    return f"The run stays in {run.directory}: {advice}."
