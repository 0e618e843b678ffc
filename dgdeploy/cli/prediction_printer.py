"""The output of `predict`: a table, CSV or JSON Lines, printed one row at a time."""

import csv
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from dgdeploy.formatting import escape_control_characters, escape_csv_formula, escape_filename

if TYPE_CHECKING:
    from dgdeploy.data.readers.video_decode import FramePosition
    from dgdeploy.runtime.card import ModelCard
    from dgdeploy.runtime.postprocess import Prediction

OutputFormat = Literal["table", "csv", "json"]

_FLAG_HEADINGS = {"unfamiliar": "Unfamiliar  ", "needs_review": "Needs review  "}


class PredictionPrinter:
    """Prints predictions to standard output.

    Args:
        card: The model's card. Review thresholds in it add the column `needs_review`.
        output_format: The format of the rows.
        unfamiliar: Whether to add the column `unfamiliar`.
        top_k: The number of classes to print, up to the class count. None prints only the label.
        has_frames: Whether to add the columns `frame` and `time`, which are empty for an image.
    """

    def __init__(
        self,
        card: "ModelCard",
        output_format: OutputFormat,
        unfamiliar: bool,
        top_k: int | None,
        has_frames: bool,
    ) -> None:
        self._classes = card.classes
        self._format = output_format
        self._has_frames = has_frames
        self._has_top_k = top_k is not None
        self._class_count = min(top_k or 1, len(card.classes))
        self._flag_names = ["unfamiliar"] if unfamiliar else []
        if card.review_margins:
            self._flag_names.append("needs_review")
        # Always quoted: where a spreadsheet expects semicolons, one would start a new cell.
        self._csv_writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)

    def print_heading(self) -> None:
        """Print the column names. JSON Lines has none."""
        further_ranks = range(2, self._class_count + 1)
        if self._format == "csv":
            rank_names = [f"label_{rank},confidence_{rank}" for rank in further_ranks]
            source_names = "image,frame,time" if self._has_frames else "image"
            print(",".join([source_names, "label,confidence", *self._flag_names, *rank_names]))
        elif self._format == "table":
            labels = ["Label", *(f"Label {rank}" for rank in further_ranks)]
            class_headings = "".join(f"{label:<16} Confidence  " for label in labels)
            flag_headings = "".join(_FLAG_HEADINGS[name] for name in self._flag_names)
            frame_headings = f"{'Frame':>8} {'Time':>10}  " if self._has_frames else ""
            print(f"{class_headings}{flag_headings}{frame_headings}Image")

    def print_row(self, source: "Path | FramePosition", prediction: "Prediction") -> None:
        """Print the prediction for an image file or for a frame."""
        frame_fields: dict[str, float] = {}
        if isinstance(source, Path):
            name = escape_filename(str(source))
        else:
            name = escape_filename(source.source)
            frame_fields = {"frame": source.index, "time": round(source.time, 3)}
        ranking = self._rank_classes(prediction)
        flags = {flag_name: getattr(prediction, flag_name) for flag_name in self._flag_names}
        if self._format == "json":
            top_classes = [{"label": label, "confidence": value} for label, value in ranking]
            record = {"image": name, **frame_fields, **top_classes[0], **flags}
            if self._has_top_k:
                record["top_k"] = top_classes
            print(msgspec.json.encode(record).decode())
            return
        if self._format == "table" or sys.stdout.isatty():
            name = escape_control_characters(name)
            ranking = [(escape_control_characters(label), value) for label, value in ranking]
        if self._format == "csv":
            cells: list[object] = []
            for label, value in ranking:
                cells += [escape_csv_formula(label), round(value, 4)]
            source_cells: list[object] = [escape_csv_formula(name)]
            if self._has_frames:
                source_cells += [frame_fields.get("frame", ""), frame_fields.get("time", "")]
            self._csv_writer.writerow(
                [*source_cells, *cells[:2], *map(int, flags.values()), *cells[2:]]
            )
            return
        class_cells = "".join(f"{label:<16} {value:>10.1%}  " for label, value in ranking)
        flag_cells = "".join(
            ("yes" if flag else "no").ljust(len(_FLAG_HEADINGS[flag_name]))
            for flag_name, flag in flags.items()
        )
        frame_cells = "{frame:>8} {time:>10.3f}".format(**frame_fields) if frame_fields else ""
        if self._has_frames:
            frame_cells = f"{frame_cells:<19}  "
        print(f"{class_cells}{flag_cells}{frame_cells}{name}")

    def _rank_classes(self, prediction: "Prediction") -> list[tuple[str, float]]:
        """Return the most probable classes with their probabilities, the predicted one first."""
        ranking = [(prediction.label, prediction.confidence)]
        if self._class_count > 1:
            for index in (-prediction.probabilities).argsort(kind="stable")[: self._class_count]:
                if self._classes[index] != prediction.label:
                    ranking.append((self._classes[index], float(prediction.probabilities[index])))
        return ranking[: self._class_count]
