"""The schemas of a run's `run.json` and `metrics.jsonl`."""

from datetime import datetime
from typing import Literal

import msgspec

from dgdeploy.data.metrics import DomainScore
from dgdeploy.runtime.pixels import PreprocessConfig

# Format 2 adds `bit_depth: null` and `is_16_bit` to run.json, and the roles `excluded` and
# `pseudo-labelled` to split.jsonl. Release 0.4.0 cannot read them.
RUN_FORMAT_VERSION = 2

StopReason = Literal["converged", "callback", "interrupted"]
"""Why a run ended before its last epoch: `train.early_stopping`, a callback, or `--finish`."""


class EpochMetrics(msgspec.Struct, frozen=True):
    """The metrics of one epoch."""

    epoch: int
    """The number of completed epochs."""
    losses: dict[str, float]
    """Each loss's weighted mean since the previous validation, by name."""
    validation: float
    """Balanced accuracy on source validation, which selects the epoch."""
    images_per_second: float
    held_out: float | None = None
    """Accuracy in the held-out domains, if `train.oracle` is set. It is only reported."""
    stop_reason: StopReason | None = None
    """Set in the last epoch of a run that stopped early."""


class EarlyStop(msgspec.Struct, frozen=True):
    """Why and when a run ended before its last epoch."""

    reason: StopReason
    trained_epochs: int
    planned_epochs: int

    def format_message(self) -> str:
        """Return a sentence for the user."""
        cause = {
            "converged": "it had converged",
            "callback": "a callback requested it",
            "interrupted": "it was interrupted",
        }[self.reason]
        return (
            f"Training stopped after {self.trained_epochs} of {self.planned_epochs} epochs, "
            f"because {cause}."
        )


class TrainingResult(msgspec.Struct, frozen=True):
    """The result of a finished run."""

    selected_epoch: int
    """0 for an imported model."""
    checkpoint_sha256: str
    domains: dict[str, DomainScore]
    seconds: float
    hardware: str
    versions: dict[str, str]
    oracle_accuracy: float | None = None
    """The highest held-out accuracy of any epoch. It is an upper bound, and selects nothing."""
    early_stop: EarlyStop | None = None
    """None if the run trained for all its epochs."""
    pretrained_fraction: float = 0
    """The fraction of the pretrained weights that was mixed into those of the selected epoch."""


class RunMetadata(msgspec.Struct, frozen=True):
    """The content of `run.json`."""

    id: str
    created: datetime
    data: str
    """The root directory of the images. A relative path starts at the run directory."""
    pixels: PreprocessConfig
    result: TrainingResult | None = None
    """None until the run has finished."""
    imported: str | None = None
    """The name of the imported file, or None if dgdeploy trained the model."""
    format: int = RUN_FORMAT_VERSION
    """A resumed run keeps its version, because its split and `pixels` are not rewritten."""
