"""A run's loss and accuracy by epoch, in the coordinates of the templates' plot area."""

import math
from dataclasses import dataclass

from dgdeploy.artifacts.run import Run

_PLOT_SIZE = 200
_GRID_FRACTIONS = (0, 0.25, 0.5, 0.75, 1)


@dataclass(frozen=True, kw_only=True)
class Curve:
    """One line plot. The labels of each axis are evenly spaced, and y increases downwards."""

    title: str
    x_labels: tuple[int, int]
    y_labels: list[str]
    points: list[tuple[float, float]]
    selected_x: float
    """The position of the selected epoch."""


def build_curves(run: Run) -> list[Curve]:
    """Return the validation accuracy, any held-out accuracy, and each loss term of `run`."""
    epochs = run.load_epochs()
    series: dict[str, dict[int, float]] = {}
    for row in epochs:
        values = {"Source validation, balanced accuracy": row.validation}
        if row.held_out is not None:
            values["Held-out accuracy (selects nothing)"] = row.held_out
        values.update({f"Loss: {name}": loss for name, loss in row.losses.items()})
        for title, value in values.items():
            if math.isfinite(value):
                series.setdefault(title, {})[row.epoch] = value
    return [
        _build_curve(title, values, epochs[-1].epoch, run.result.selected_epoch)
        for title, values in series.items()
    ]


def _build_curve(
    title: str, values: dict[int, float], last_epoch: int, selected_epoch: int
) -> Curve:
    is_loss = title.startswith("Loss")
    low = min(0, *values.values())
    span = (max(values.values()) - low or 1) if is_loss else 1
    x_scale = _PLOT_SIZE / max(1, last_epoch)
    return Curve(
        title=title,
        x_labels=(0, last_epoch),
        y_labels=[
            format(low + span * fraction, ".2g" if is_loss else ".0%")
            for fraction in _GRID_FRACTIONS
        ],
        points=[
            (round(epoch * x_scale, 1), round(_PLOT_SIZE * (1 - (value - low) / span), 1))
            for epoch, value in values.items()
        ],
        selected_x=round(selected_epoch * x_scale, 1),
    )
