"""A sweep's results as table cells, CSV, Markdown and a plot."""

import csv
import re
from pathlib import Path
from statistics import mean, stdev

import msgspec

from dgdeploy.artifacts.run_metadata import TrainingResult
from dgdeploy.config.schema import Recipe
from dgdeploy.formatting import escape_csv_formula
from dgdeploy.utils import filesystem

MEAN_COLUMN = "Mean"
_MARKDOWN_SYNTAX = re.compile(r"[\\`*|<>\[\]&~$]|\b_|_\b")
_PLOT_WIDTH_INCHES = 7
_PLOT_MARGIN_INCHES = 1.4
_ROW_PADDING_INCHES = 0.25
_METHOD_HEIGHT_INCHES = 0.1
_MARKER_SPREAD = 0.6  # the fraction of a row's height that its markers occupy


class SweepRow(msgspec.Struct, frozen=True):
    """One run's accuracy on its held-out images. The serialized names are the CSV columns."""

    method: str
    held_out: str
    seed: int
    accuracy: float
    balanced_accuracy: float
    oracle_accuracy: float | None
    seconds: float
    device_description: str = msgspec.field(name="hardware")

    @classmethod
    def from_result(cls, recipe: Recipe, fold: str, result: TrainingResult) -> "SweepRow":
        """Return the row of one run, weighting its held-out domains by their image counts."""
        scores = [score for score in result.domains.values() if score.held_out]
        image_count = sum(score.images for score in scores)
        accuracy_sum = sum(score.accuracy * score.images for score in scores)
        balanced_accuracy_sum = sum(score.balanced_accuracy * score.images for score in scores)
        return cls(
            method=recipe.display_name,
            held_out=fold,
            seed=recipe.train.seed,
            accuracy=accuracy_sum / image_count,
            balanced_accuracy=balanced_accuracy_sum / image_count,
            oracle_accuracy=result.oracle_accuracy,
            seconds=result.seconds,
            device_description=result.hardware,
        )


class SweepResult(msgspec.Struct, frozen=True):
    """The finished runs of a sweep."""

    directory: Path = msgspec.field(name="folder")
    folds: list[str]
    """All folds, including unfinished ones. A seed has a mean only when it has every fold."""
    rows: list[SweepRow]

    def group_accuracies(self) -> dict[str, list[list[float]]]:
        """Return each method's table columns: one per fold, then the mean over folds.

        A column holds one accuracy per seed, in percent. Oracle selection is a separate method.
        """
        accuracies: dict[str, dict[int, dict[str, float]]] = {}  # by method, seed and fold
        for row in self.rows:
            row_accuracies = {row.method: row.accuracy}
            if row.oracle_accuracy is not None:
                row_accuracies[f"{row.method} (oracle selection)"] = row.oracle_accuracy
            for method, accuracy in row_accuracies.items():
                by_fold = accuracies.setdefault(method, {}).setdefault(row.seed, {})
                by_fold[row.held_out] = 100 * accuracy
        return {
            method: self._build_columns(list(by_seed.values()))
            for method, by_seed in accuracies.items()
        }

    def _build_columns(self, seed_results: list[dict[str, float]]) -> list[list[float]]:
        columns = []
        for fold in self.folds:
            columns.append([result[fold] for result in seed_results if fold in result])
        complete_results = [result for result in seed_results if len(result) == len(self.folds)]
        columns.append([mean(result.values()) for result in complete_results])
        return columns

    def format_cells(self) -> list[list[str]]:
        """Return the table's rows, starting with the header."""
        table = [["Method", *self.folds, MEAN_COLUMN]]
        for method, columns in self.group_accuracies().items():
            table.append([method, *map(_format_cell, columns)])
        return table

    def format_caption(self) -> str:
        """Return the table's caption."""
        seed_count = len({row.seed for row in self.rows})
        aggregation = "one seed"
        if seed_count > 1:
            aggregation = f"mean and standard deviation of {seed_count} seeds"
        return f"Held-out accuracy (%), {aggregation}, selected on source validation."


def write_summary(result: SweepResult) -> None:
    """Write `results.csv` (one line per run), `results.md` and `results.png`, each atomically."""
    with filesystem.atomic_write_path(result.directory / "results.csv") as temp_path:
        _write_csv(result.rows, temp_path)
    filesystem.write_file(result.directory / "results.md", _format_markdown(result).encode())
    with filesystem.atomic_write_path(result.directory / "results.png") as temp_path:
        _write_plot(result, temp_path)


def _format_cell(accuracies: list[float]) -> str:
    if len(accuracies) > 1:
        return f"{mean(accuracies):.1f} ± {stdev(accuracies):.1f}"
    return f"{accuracies[0]:.1f}" if accuracies else ""


def _write_csv(rows: list[SweepRow], path: Path) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(SweepRow.__struct_encode_fields__)
        for row in rows:
            writer.writerow(
                escape_csv_formula(value) if isinstance(value, str) else value
                for value in msgspec.structs.astuple(row)
            )


def _format_markdown(result: SweepResult) -> str:
    table = [list(map(_escape_markdown, row)) for row in result.format_cells()]
    alignment_row = ["---"] + ["---:"] * (len(table[0]) - 1)
    table.insert(1, alignment_row)
    lines = [f"| {' | '.join(row)} |" for row in table]
    return "\n".join([*lines, "", result.format_caption(), ""])


def _escape_markdown(text: str) -> str:
    single_line = " ".join(text.split())
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", single_line)


def _write_plot(result: SweepResult, path: Path) -> None:
    """Plot a marker at each method's mean accuracy, and a line over the range of its seeds."""
    from matplotlib.figure import Figure

    row_labels = [*result.folds, MEAN_COLUMN]
    row_count = len(row_labels)
    accuracies = result.group_accuracies()
    method_count = len(accuracies)
    row_height = _ROW_PADDING_INCHES + _METHOD_HEIGHT_INCHES * method_count
    figure_height = _PLOT_MARGIN_INCHES + row_count * row_height
    figure = Figure((_PLOT_WIDTH_INCHES, figure_height), layout="constrained")
    axes = figure.subplots()
    for method_index, (method, columns) in enumerate(accuracies.items()):
        color = f"C{method_index}"
        offset = _MARKER_SPREAD * ((method_index + 0.5) / method_count - 0.5)
        y_positions = [index + offset for index, column in enumerate(columns) if column]
        nonempty_columns = [column for column in columns if column]
        minima = [min(column) for column in nonempty_columns]
        maxima = [max(column) for column in nonempty_columns]
        means = [mean(column) for column in nonempty_columns]
        axes.hlines(y_positions, minima, maxima, color)
        axes.plot(means, y_positions, "o", color=color, label=method)
    axes.set_yticks(range(row_count), row_labels, parse_math=False)
    axes.set_yticks([index + 0.5 for index in range(row_count - 1)], minor=True)
    axes.set(xlabel="Held-out accuracy (%)", ylim=(row_count - 0.5, -0.5))
    axes.tick_params(which="both", left=False)
    axes.grid(axis="x", alpha=0.2)
    axes.grid(axis="y", which="minor", alpha=0.4)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=min(3, method_count), frameon=False)
    figure.savefig(path, dpi=150)
