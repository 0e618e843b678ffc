"""The training state that a run saves, from which it can be resumed or finished."""

from typing import NamedTuple

import msgspec

from dgdeploy.artifacts.run import Run
from dgdeploy.artifacts.run_metadata import EpochMetrics
from dgdeploy.training.checkpoint import (
    StateDict,
    add_prefix,
    extract_prefix,
    load_tensors,
    save_tensors,
)

_BEST_WEIGHTS_PREFIX = "best/"


class TrainingState(NamedTuple):
    """A run after a validated epoch."""

    epochs: list[EpochMetrics]
    best_weights: StateDict
    """The averaged weights of the epoch that `select_epoch` returns."""
    step_state: StateDict
    """The result of `TrainStep.state_dict`."""


def save_training_state(run: Run, state: TrainingState) -> None:
    """Replace the saved state of `run` atomically."""
    tensors = state.step_state | add_prefix(_BEST_WEIGHTS_PREFIX, state.best_weights)
    save_tensors(run.training_state_path, tensors, msgspec.json.encode(state.epochs).decode())


def load_training_state(run: Run) -> TrainingState:
    """Return the saved state of `run`, or raise `DgdeployError` if it is missing or damaged."""
    tensors, note = load_tensors(run.training_state_path)
    epochs = msgspec.json.decode(note, type=list[EpochMetrics])
    step_state = {
        name: tensor
        for name, tensor in tensors.items()
        if not name.startswith(_BEST_WEIGHTS_PREFIX)
    }
    return TrainingState(epochs, extract_prefix(_BEST_WEIGHTS_PREFIX, tensors), step_state)
