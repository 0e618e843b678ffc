"""The CSV file with every prediction of `evaluate`."""

import csv
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dgdeploy.evaluation.classification_metrics import ScoredImages
from dgdeploy.evaluation.reports.page import check_replaceable
from dgdeploy.formatting import escape_csv_formula
from dgdeploy.utils.filesystem import atomic_write_path

_HEADER = "image,domain,label,prediction,confidence,correct,needs_review,source_validation\n"


def check_csv_replaceable(path: Path) -> None:
    """Raise `DgdeployError` if `path` exists, and has other columns than those written here."""
    check_replaceable(path, _HEADER.encode())


def write_prediction_csv(
    path: Path, scored: ScoredImages, is_validation: NDArray[np.bool_]
) -> None:
    """Write one row for each image of `scored`, in the order of their paths."""
    index = scored.index
    is_correct = scored.is_correct
    with (
        atomic_write_path(path) as temp_path,
        temp_path.open("w", encoding="utf-8", newline="") as file,
    ):
        file.write(_HEADER)
        # Always quoted: where a spreadsheet expects semicolons, one would start a new cell.
        writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        for image_index in sorted(range(len(index)), key=index.paths.__getitem__):
            texts = (
                index.paths[image_index],
                index.domains[index.domain[image_index]],
                index.classes[index.label[image_index]],
                index.classes[scored.predicted[image_index]],
            )
            flags = (
                is_correct[image_index],
                scored.needs_review is not None and scored.needs_review[image_index],
                is_validation[image_index],
            )
            confidence = round(float(scored.confidence[image_index]), 4)
            writer.writerow((*map(escape_csv_formula, texts), confidence, *map(int, flags)))
