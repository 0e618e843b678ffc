"""The `init` and `check` commands."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Argument, Exit, Option, Typer

from dgdeploy import workflows
from dgdeploy.cli.options import Data, Json, Overrides, RecipeFile
from dgdeploy.cli.output import format_domain, print_json, print_line, print_table
from dgdeploy.formatting import format_count, format_truncated_list, quote_argument

if TYPE_CHECKING:
    from dgdeploy.workflows._check import DataCheckResult

app = Typer()

_MAX_CLASS_COLUMNS = 8
_MAX_ROWS = 30
_TRUNCATED_ROW_COUNT = 10  # shown at each end of a table that exceeds _MAX_ROWS


@app.command(rich_help_panel="Data")
def init(
    data: Annotated[Path, Argument(help="A directory of images, a CSV manifest or a list file.")],
    layout: Annotated[
        str | None, Option(help="What each directory level represents, as in domain/class.")
    ] = None,
    held_out: Annotated[
        list[str] | None, Option(help="A domain to score but not train on. Repeatable.")
    ] = None,
    out: Annotated[Path, Option(help="The recipe to write.")] = Path("recipe.toml"),
    overrides: Overrides = None,
    json: Json = False,
) -> None:
    """Inspect your images and write a commented recipe for them."""
    result = workflows.init(
        data, layout=layout, held_out=held_out or (), out=out, overrides=overrides or ()
    )
    if json:
        print_json(result)
        return
    print_line(format_count(result.images, "image"))
    print_line(
        f"{format_count(len(result.classes), 'class')}: {format_truncated_list(result.classes, 10)}"
    )
    print_line(
        f"{format_count(len(result.domains), 'domain')}: "
        f"{format_truncated_list(result.domains, 10)}"
    )
    resize_description = (
        f"reduced {result.reduction:g} times" if result.reduction > 1 else "not reduced"
    )
    height, width = result.shape
    input_height, input_width = result.size
    print_line(
        f"A typical image is {height} high and {width} wide. At {input_height}x{input_width} it "
        f"is {resize_description}."
    )
    for note in result.notes:
        print_line(note)
    print_line(f"\nWrote {result.recipe}. Next: dgdeploy check {quote_argument(result.recipe)}")


@app.command(rich_help_panel="Data")
def check(
    recipe: RecipeFile, data: Data = None, overrides: Overrides = None, json: Json = False
) -> None:
    """Count images by domain and class, and report every problem with them."""
    result = workflows.check(recipe, data=data, overrides=overrides or ())
    if json:
        print_json(result)
    else:
        _print_check_result(result)
    raise Exit(2 if result.errors else 0)


def _print_check_result(result: "DataCheckResult") -> None:
    if result.images:
        _print_counts(result)
    for issue in result.warnings:
        print_line(Text("Warning: ", "yellow"), issue.format_message(_MAX_ROWS), "\n")
    for issue in result.errors:
        print_line(Text("Error: ", "red"), issue.format_message(_MAX_ROWS), "\n")
    error_count = sum(len(issue.cases) or 1 for issue in result.errors)
    warning_count = sum(len(issue.cases) or 1 for issue in result.warnings)
    print_line(
        f"{format_count(result.images, 'image')}, {format_count(error_count, 'error')}, "
        f"{format_count(warning_count, 'warning')}. --json lists every count and case."
    )


def _print_counts(result: "DataCheckResult") -> None:
    """Print one domain-by-class table, or separate tables if there are many classes."""
    columns = list(result.classes) if len(result.classes) <= _MAX_CLASS_COLUMNS else []
    rows = [
        (
            format_domain(name, count.held_out),
            *(f"{count.classes.get(class_name, 0):,}" for class_name in columns),
            *(f"{number:,}" for number in (count.images, count.groups)),
            "" if count.held_out else f"{count.validation:,}",
        )
        for name, count in result.domains.items()
    ]
    totals = [count.images for count in result.domains.values()]
    headings = (f">{name}" for name in (*columns, "Images", "Groups", "Validation"))
    print_table(("Domain", *headings), _truncate_rows(rows, totals))
    print_line()
    if not columns:
        domain_counts = Counter(name for count in result.domains.values() for name in count.classes)
        rows = [
            (name, f"{count:,}", f"{domain_counts[name]:,}")
            for name, count in result.classes.items()
        ]
        print_table(
            ("Class", ">Images", ">Domains"), _truncate_rows(rows, list(result.classes.values()))
        )
        print_line()


def _truncate_rows(rows: Sequence[Sequence[str]], sizes: list[int]) -> Sequence[Sequence[str]]:
    """Return `rows`, or only the largest and smallest if there are more than `_MAX_ROWS`."""
    if len(rows) <= _MAX_ROWS:
        return rows
    order = sorted(range(len(rows)), key=lambda index: -sizes[index])
    largest_rows = [rows[index] for index in order[:_TRUNCATED_ROW_COUNT]]
    smallest_rows = [rows[index] for index in order[-_TRUNCATED_ROW_COUNT:]]
    omitted_count = len(rows) - 2 * _TRUNCATED_ROW_COUNT
    return [*largest_rows, (f"({omitted_count:,} more)",), *smallest_rows]
