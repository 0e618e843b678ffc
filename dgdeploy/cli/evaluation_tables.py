"""Terminal output for the result of `evaluate`."""

from typing import TYPE_CHECKING

from rich.text import Text

from dgdeploy.cli.output import Cell, print_line, print_table

if TYPE_CHECKING:
    from dgdeploy.evaluation.classification_metrics import ClassMetrics, DomainMetrics
    from dgdeploy.workflows._evaluate import EvaluationResult

_RATING_STYLES = {"good": "green", "fair": "yellow", "poor": "bold red"}
_MAX_CLASS_ROW_COUNT = 20


def print_evaluation_result(result: "EvaluationResult") -> None:
    """Print the headline, the domain and class tables, the notes and the next steps."""
    worst = result.domains[result.worst_domain]
    print_line(
        f"{result.model.name} on {result.backend}: ",
        Text(f"{result.rating}, {worst.accuracy:.1%} accuracy", _RATING_STYLES[result.rating]),
        f" in {result.worst_domain}\n",
    )
    _print_domains(result.domains)
    print_line()
    _print_classes(result.metrics.classes)
    print_line(
        f"\nMean confidence {result.metrics.mean_confidence:.1%}, accuracy {result.accuracy:.1%}, "
        f"expected calibration error {100 * result.metrics.ece:.1f} points."
    )
    for note in result.notes:
        print_line(note)
    print_line(f"Wrote {result.page} and {result.predictions}\n\nNext:")
    for step in result.next_steps:
        print_line(f"  {step.purpose}:\n    {step.command}")


def _print_domains(domains: dict[str, "DomainMetrics"]) -> None:
    has_review = any(row.review_rate is not None for row in domains.values())
    headings = ["Domain", ">Images", ">Groups", ">Accuracy", ">95% interval", ">Balanced", "Rating"]
    if has_review:
        headings += [">Sent to\nreview", ">Accuracy\nof the rest"]
    table_rows = []
    for name, row in domains.items():
        cells: list[Cell] = [
            name if row.role in name else f"{name} ({row.role})",
            f"{row.images:,}",
            f"{row.groups:,}",
            f"{row.accuracy:.1%}",
            f"{100 * row.interval[0]:.1f} to {row.interval[1]:.1%}",
            f"{row.balanced_accuracy:.1%}",
            Text(row.rating, _RATING_STYLES[row.rating]),
        ]
        if has_review:
            cells += [_format_percent(row.review_rate), _format_percent(row.accepted_accuracy)]
        table_rows.append(cells)
    print_table(headings, table_rows)


def _print_classes(classes: dict[str, "ClassMetrics"]) -> None:
    """Print the classes that have images, lowest F1 first."""
    present_classes = [(name, row) for name, row in classes.items() if row.images]
    present_classes.sort(key=lambda item: item[1].f1 or 0)
    table_rows = [
        [name, f"{row.images:,}", *map(_format_percent, (row.precision, row.recall, row.f1))]
        for name, row in present_classes[:_MAX_CLASS_ROW_COUNT]
    ]
    if len(present_classes) > _MAX_CLASS_ROW_COUNT:
        table_rows.append([f"({len(present_classes) - _MAX_CLASS_ROW_COUNT:,} more)"])
    print_table(("Class", ">Images", ">Precision", ">Recall", ">F1"), table_rows)


def _format_percent(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"
