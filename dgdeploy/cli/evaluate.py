"""The `evaluate`, `compare` and `report` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from dgdeploy import workflows
from dgdeploy.cli.evaluation_tables import print_evaluation_result
from dgdeploy.cli.options import (
    BackendName,
    Json,
    MinRecall,
    MovedData,
    RunDirectory,
    Strict,
    Tolerance,
)
from dgdeploy.cli.output import print_json, print_line
from dgdeploy.cli.result_tables import print_domain_table, print_headline

app = Typer()

LabelledData = Annotated[Path, Option(help="Labelled images: a directory, a manifest or a recipe.")]
InferredLayout = Annotated[
    str | None, Option(help="The directory levels. By default, inferred from the class names.")
]
NoImages = Annotated[bool, Option("--no-images", help="Embed none of your images in the page.")]


@app.command(rich_help_panel="New site")
def evaluate(
    data: LabelledData,
    model: Annotated[
        Path | None, Argument(help="A model file, a run or a bundle. By default, the latest run.")
    ] = None,
    layout: InferredLayout = None,
    backend: BackendName = None,
    out: Annotated[
        Path, Option(help="The page to write. The CSV of predictions is written beside it.")
    ] = Path("evaluation.html"),
    no_images: NoImages = False,
    json: Json = False,
) -> None:
    """Measure a model's accuracy on labelled images, and show its errors."""
    result = workflows.evaluate(
        model, data=data, layout=layout, backend=backend, out=out, images=not no_images
    )
    if json:
        print_json(result)
    else:
        print_evaluation_result(result)


@app.command(rich_help_panel="Ship")
def compare(
    new: Annotated[Path, Argument(help="The candidate model file.")],
    old: Annotated[Path, Argument(help="The deployed model file.")],
    data: LabelledData,
    layout: InferredLayout = None,
    backend: BackendName = None,
    tolerance: Tolerance = 1.0,
    min_recall: MinRecall = 0,
    strict: Strict = False,
    json: Json = False,
) -> None:
    """Check, in each domain, that a new model is as accurate as the deployed one."""
    result = workflows.compare(
        new,
        old,
        data=data,
        layout=layout,
        backend=backend,
        tolerance=tolerance / 100,
        min_recall=min_recall / 100,
    )
    if json:
        print_json(result)
    else:
        print_headline(f"{result.new} against {result.old}", result)
        print_domain_table(result.domains, [*result.failures, *result.notes], "Old", "New")
    raise Exit(0 if result.is_accepted(strict) else 1)


@app.command(rich_help_panel="Ship")
def report(
    run: RunDirectory = None,
    out: Annotated[
        Path | None, Option(help="The output file. By default, report.html in the run.")
    ] = None,
    no_images: NoImages = False,
    seconds: Annotated[float, Option(help="The duration of each latency measurement.")] = 1,
    data: MovedData = None,
) -> None:
    """Write one HTML page with a run's verdicts, accuracy, latency and provenance."""
    path = workflows.report(run, out=out, images=not no_images, seconds=seconds, data=data)
    print_line(f"Wrote {path}")
