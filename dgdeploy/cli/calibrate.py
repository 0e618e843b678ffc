"""The `calibrate` command."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from dgdeploy import workflows
from dgdeploy.cli.options import Json, Layout, RunDirectory
from dgdeploy.cli.output import print_json, print_line, print_table
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import (
    format_percent,
    format_truncated_list,
    normalize_name,
    quote_argument,
)

if TYPE_CHECKING:
    from dgdeploy.workflows._calibrate import CalibrationResult

app = Typer()

_HIGH_REVIEW_RATE = 0.5


@app.command(rich_help_panel="New site")
def calibrate(
    data: Annotated[
        Path, Option(help="The site's labelled images: a directory, a manifest or a recipe.")
    ],
    run: RunDirectory = None,
    recall: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS=PERCENT",
            help="The fraction of a class that must get its label or go to review. Repeatable.",
        ),
    ] = None,
    max_error: Annotated[
        str | None,
        Option(metavar="PERCENT", help="The maximum error rate among images not sent to review."),
    ] = None,
    labels: Annotated[
        Path | None, Option(help="A CSV file of path and label, whose paths start from --data.")
    ] = None,
    layout: Layout = None,
    json: Json = False,
) -> None:
    """Fit confidence and review thresholds on a site's labelled images, for the next export."""
    result = workflows.calibrate(
        run,
        data=data,
        labels=labels,
        layout=layout,
        recall=_parse_recall_targets(recall or []),
        max_error=None if max_error is None else _parse_percent(max_error, "--max-error"),
    )
    if json:
        print_json(result)
    else:
        _print_calibration_result(result)


def _parse_recall_targets(arguments: list[str]) -> dict[str, float]:
    targets = {}
    for argument in arguments:
        name, _, percent = argument.rpartition("=")
        name = normalize_name(name)
        if not name:
            raise DgdeployError(f"--recall must be CLASS=PERCENT, as in rust=95, got '{argument}'.")
        if name in targets:
            raise DgdeployError(f"--recall names '{name}' more than once.")
        targets[name] = _parse_percent(percent, f"--recall for {name}")
        if targets[name] < 0.01:
            raise DgdeployError(f"--recall takes a percentage, as in {name}=95, got '{argument}'.")
    return targets


def _parse_percent(text: str, option: str) -> float:
    """Return the percentage in `text` as a fraction."""
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 < percent < 100:
        raise DgdeployError(f"{option} must be a percentage above 0 and below 100, got '{text}'.")
    return round(percent / 100, 12)


def _print_calibration_result(result: "CalibrationResult") -> None:
    print_line(
        f"Calibrated on {result.images:,} images of {result.site} ({result.groups:,} independent): "
        f"accuracy {result.accuracy:.1%}, temperature {result.temperature:.2f}."
    )
    if result.review_margins:
        headings = (">Images", ">Labelled\ncorrectly", ">Correct or\nreviewed", ">Target")
        rows = [
            (
                name,
                f"{row.images:,}",
                f"{row.recall_without_review:.1%}",
                f"{row.recall:.1%}",
                "" if row.target is None else f"{format_percent(row.target)}%",
                f"{row.review_rate:.1%}",
            )
            for name, row in result.classes.items()
        ]
        print_table(("Class", *headings, ">Sent to\nreview"), rows)
        summary = f"{result.review_rate:.1%} of images will go to review."
        if result.review_rate < 1:
            summary += f" Of the others, {result.error_rate:.1%} are wrong"
            if result.max_error is not None:
                summary += f" (maximum {format_percent(result.max_error)}%)"
            summary += "."
        print_line(summary)
        if result.review_rate > _HIGH_REVIEW_RATE:
            print_line(
                "To review fewer, lower a target, label more images or run `dgdeploy adapt`."
            )
        print_line(
            "The targets hold with 95% confidence for new images from the same site. The rates "
            "above are from the calibration images, so they are not an independent test."
        )
    else:
        print_line("There is no --recall or --max-error, so no image will go to review.")
    for note in result.notes:
        print_line(note)
    if result.stale_files:
        print_line(
            f"These files lack this calibration: {format_truncated_list(result.stale_files)}."
        )
    flags = [flag for flag in ("fp16", "int8") if any(flag in name for name in result.stale_files)]
    command = ["dgdeploy export", quote_argument(result.run), *(f"--{flag}" for flag in flags)]
    print_line(f"Next: {' '.join(command)}")
