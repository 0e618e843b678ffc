"""Resolution of a command's arguments to a run, a model file or a model store."""

import logging
import os
from pathlib import Path

from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.bundle import Bundle
from dgdeploy.artifacts.model_store import ModelStore
from dgdeploy.artifacts.run import LATEST_RUN_FILE, RUNS_DIRECTORY, Run
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.card import read_card

logger = logging.getLogger(__name__)


def find_run(run: Run | PathLike | None = None, runs_directory: Path = RUNS_DIRECTORY) -> Run:
    """Return and log `run`, the run in that directory, or the latest run of `runs_directory`."""
    if not isinstance(run, Run):
        run = Run.open_directory(run, runs_directory)
    logger.info(f"Run: {run.directory}")
    return run


def find_model(model: PathLike | None = None, runs_directory: Path = RUNS_DIRECTORY) -> Path:
    """Return and log the path of a model file.

    Args:
        model: A file, a file name in the latest run, or a run or bundle directory, which selects
            its `model.onnx`. By default, the bundle in the current directory or the latest run.
        runs_directory: The directory that records the latest run.

    Raises:
        DgdeployError: If there is no such file.
    """
    if bundle := Bundle.find_in_directory(model or "."):
        model = bundle.model()
    if model is not None and Path(model).is_file():
        path = Path(model)
    else:
        path = _find_model_in_run(model, runs_directory)
    logger.info(f"Model: {path}")
    return path


def find_model_store(
    model_path: Path,
    store: ModelStore | PathLike | None = None,
    runs_directory: Path = RUNS_DIRECTORY,
) -> ModelStore:
    """Return the run or bundle that verifies a model file.

    Args:
        model_path: An ONNX file or a TensorRT engine.
        store: A run or a bundle, or its directory. By default, the one that the file's card names.
        runs_directory: The directory to search if the file is outside its run or bundle.

    Raises:
        DgdeployError: If no run or bundle is found.
    """
    if isinstance(store, ModelStore):
        return store
    if store:
        return Bundle.find_in_directory(store) or Run.open_directory(store)
    card = read_card(model_path)
    if bundle := Bundle.find_for_model(model_path, card):
        return bundle
    if run := Run.find_for_model(model_path, card, runs_directory):
        return run
    raise DgdeployError(
        f"The reference logits for {model_path} are in its run or in a bundle. Neither was found "
        f"in its parent directories or in {runs_directory}/. Name one with --run."
    )


def _find_model_in_run(model: PathLike | None, runs_directory: Path) -> Path:
    if model is None or Path(model).is_dir():
        run = Run.open_directory(model, runs_directory)
        path = run.model()
    elif Path(model).name == os.fspath(model) and (runs_directory / LATEST_RUN_FILE).is_file():
        run = Run.open_directory(None, runs_directory)
        path = run.directory / model
    else:
        raise DgdeployError(f"There is no model file at {model}.")
    run.check_finished()
    if not path.is_file():
        raise DgdeployError(_describe_missing_model(run, path.name))
    return path


def _describe_missing_model(run: Run, name: str) -> str:
    rejected_path = run.get_rejected_path(name)
    if rejected_path.is_file():
        return f"{name} failed the parity check. To inspect it anyway, pass {rejected_path}."
    if name.endswith(".plan"):
        command = "build model.frame.onnx" if ".frame." in name else "build"
    else:
        flags = [f"--{precision}" for precision in ("fp16", "int8") if precision in name]
        if ".frame." in name:
            flags.append("--frame-size WIDTHxHEIGHT")
        command = " ".join(["export", *flags])
    return (
        f"There is no {name} in the current directory or in {run.directory}. "
        f"Create it with `dgdeploy {command}`."
    )
