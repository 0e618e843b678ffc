"""The `adapt` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option, Typer

from dgdeploy import workflows
from dgdeploy.cli.options import Json, Overrides, RunDirectory, RunOutputDirectory, Tolerance
from dgdeploy.cli.output import print_json, print_line, print_table
from dgdeploy.cli.train import configure_training_process
from dgdeploy.formatting import format_count, format_truncated_list, quote_argument

if TYPE_CHECKING:
    from dgdeploy.workflows._adapt import AdaptResult

app = Typer()


@app.command(rich_help_panel="New site")
def adapt(
    data: Annotated[Path, Option(help="The site's frames: a directory, a manifest or a video.")],
    run: RunDirectory = None,
    labels: Annotated[
        Path | None, Option(help="A CSV file with the columns path and label, as from select.")
    ] = None,
    out: RunOutputDirectory = None,
    overrides: Overrides = None,
    resume: Annotated[
        bool, Option("--resume", help="Resume the run in --out, or the newest unfinished one.")
    ] = False,
    tolerance: Tolerance = 1.0,
    source_data: Annotated[
        Path | None, Option(help="The directory of the run's own images, if they have moved.")
    ] = None,
    json: Json = False,
) -> None:
    """Continue a run on a new site's frames, with or without labels."""
    configure_training_process()
    result = workflows.adapt(
        run,
        data=data,
        labels=labels,
        out=out,
        overrides=overrides or (),
        resume=resume,
        tolerance=tolerance / 100,
        source_data=source_data,
    )
    if json:
        print_json(result)
    else:
        print_line()
        _print_teacher(result)
        _print_accuracy(result)
        _print_next_step(result, data)
    raise Exit(0 if result.accepted else 1)


def _print_teacher(result: "AdaptResult") -> None:
    if result.objection:
        print_line(f"The foundation model does not teach here: {result.objection}.")
    if result.teacher is None:
        print_line("Without labels nothing else can, so the new run has its parent's weights.")
        return
    teacher = "a classifier on the run's own features"
    if result.teacher != "parent":
        teacher = result.teacher
    print_line(
        f"Adapted on {result.labelled_frames:,} labelled and "
        f"{format_count(result.unlabelled_frames, 'unlabelled frame')}, taught by {teacher}."
    )
    if result.new_classes:
        print_line(f"New classes: {format_truncated_list(result.new_classes)}")


def _print_accuracy(result: "AdaptResult") -> None:
    rows = [
        (name, domain.role, f"{domain.images:,}", f"{domain.before:.1%}", f"{domain.after:.1%}")
        for name, domain in result.domains.items()
    ]
    print_line()
    print_table(("Domain", "Role", ">Images", ">Before", ">After"), rows)
    print_line()
    if any(domain.role == "site" for domain in result.domains.values()):
        print_line(
            "A site row scores images that were not adapted on. It measures adaptation, not "
            "domain generalization."
        )
    else:
        print_line(
            "The accuracy at the site is unknown. To measure it, run `dgdeploy evaluate` on "
            "labelled images that were not adapted on."
        )
    if result.teacher and any(domain.role == "held out" for domain in result.domains.values()):
        print_line(
            "If the frames come from a held-out domain, its row measures adaptation, not domain "
            "generalization."
        )
    if result.parent_label_accuracy is not None and result.teacher_label_accuracy is not None:
        print_line(
            f"On the labelled frames the parent has {result.parent_label_accuracy:.0%} accuracy, "
            f"and the teacher {result.teacher_label_accuracy:.0%} by cross-validation."
        )


def _print_next_step(result: "AdaptResult", data: Path) -> None:
    for failure in result.failures:
        print_line(failure)
    if result.failures:
        print_line(
            f"The run is in {result.run}, and has not become the latest. Lower "
            "adapt.site_fraction or train.learning_rate with --set."
        )
        return
    print_line(f"The run is in {result.run}. Next: dgdeploy export --int8")
    if not result.labelled_frames:
        print_line(
            f"A few labels help most: dgdeploy select {quote_argument(result.parent)} --data "
            f"{quote_argument(data)} --count 60 --out labels.csv"
        )
