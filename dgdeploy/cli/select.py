"""The `select` command."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from dgdeploy import workflows
from dgdeploy.cli.options import Json, RunDirectory
from dgdeploy.cli.output import print_json, print_line
from dgdeploy.cli.train import configure_training_process
from dgdeploy.formatting import format_count, quote_argument

app = Typer()


@app.command(rich_help_panel="New site")
def select(
    data: Annotated[Path, Option(help="The site's frames: a directory, a manifest or a video.")],
    run: RunDirectory = None,
    count: Annotated[int, Option(min=1, help="The number of images to select.")] = 60,
    out: Annotated[Path, Option(help="The CSV file to write.")] = Path("labels.csv"),
    extend: Annotated[
        Path | None, Option(help="An earlier round's CSV file, whose rows --out starts with.")
    ] = None,
    teacher: Annotated[
        str | None,
        Option(help="A timm backbone, or 'parent' for the run's own model. By default, DINOv2-S."),
    ] = None,
    json: Json = False,
) -> None:
    """List the frames of a new site that are most worth labelling, with a contact sheet."""
    configure_training_process()
    result = workflows.select(run, data=data, count=count, out=out, extend=extend, teacher=teacher)
    if json:
        print_json(result)
        return
    summary = f"Selected {len(result.images):,} of {format_count(result.frame_count, 'frame')}"
    if result.embedded_count < result.frame_count:
        summary += f" ({result.embedded_count:,} compared)"
    if result.earlier_count:
        summary += f", after {format_count(result.earlier_count, 'row')} from {extend}"
    print_line(f"{summary}.")
    print_line(f"Open {result.sheet}, and fill in the label column of {result.labels}. Then run:")
    arguments = [result.run, "--data", data, "--labels", result.labels]
    print_line("  dgdeploy adapt ", " ".join(map(quote_argument, arguments)))
