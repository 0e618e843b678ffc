"""The commands that `evaluate` and `report` suggest after a result."""

from pathlib import Path

import msgspec

from dgdeploy.evaluation.classification_metrics import Rating
from dgdeploy.formatting import quote_argument


class NextStep(msgspec.Struct, frozen=True):
    """A command, and the reason to run it."""

    purpose: str
    command: str


def list_next_steps(rating: Rating, run_directory: Path | None = None) -> list[NextStep]:
    """Return the steps for a model with `rating`. Without `run_directory`, they name `RUN`."""
    run = quote_argument(run_directory) if run_directory else "RUN"
    if rating == "good":
        return [
            NextStep(
                "To send uncertain images to review, fit thresholds on labelled images of the site",
                f"dgdeploy calibrate {run} --data LABELLED --max-error 1",
            )
        ]
    return [
        NextStep(
            "Adapt the model on unlabelled frames of the site, other than those that you score",
            f"dgdeploy adapt {run} --data FRAMES",
        ),
        NextStep(
            "For a larger gain, label the frames that this selects, and adapt with --labels",
            f"dgdeploy select {run} --data FRAMES --count 60 --out labels.csv",
        ),
    ]
