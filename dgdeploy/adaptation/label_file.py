"""The CSV file that `select` writes and a person fills in."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from dgdeploy.data.readers.frames import read_label_rows
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import escape_csv_formula
from dgdeploy.utils.filesystem import write_file

_HEADINGS = ("path", "label", "number")


def check_overwritable(path: Path) -> None:
    """Raise `DgdeployError` unless `path` is a new `.csv` file, or an unedited one of `select`."""
    if path.suffix.lower() != ".csv":
        raise DgdeployError(f"--out must end in .csv, got {path}.")
    if not path.exists():
        return
    try:
        rows = [(listed_path, label) for _, listed_path, label in read_label_rows(path)]
    except DgdeployError as error:
        raise DgdeployError(f"{path} already exists. Choose another --out.") from error
    if any(label for _, label in rows):
        raise DgdeployError(
            f"{path} already has labels. Choose another --out. To keep these labels and select "
            "more images, also pass this file as --extend."
        )
    if path.read_bytes() != _encode_rows(rows):  # labels may be in another column
        raise DgdeployError(
            f"{path} was edited, or `select` did not write it. Choose another --out."
        )


def write_label_file(path: Path, rows: Iterable[tuple[str, str]]) -> None:
    """Write each path and label, numbered from 1, unless `check_overwritable` raises."""
    check_overwritable(path)
    write_file(path, _encode_rows(rows))


def _encode_rows(rows: Iterable[tuple[str, str]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_HEADINGS)
    for number, (listed_path, label) in enumerate(rows, 1):
        if listed_path.startswith(" "):  # the manifest reader strips each cell
            listed_path = f"./{listed_path}"
        writer.writerow([escape_csv_formula(listed_path), escape_csv_formula(label), number])
    return text.getvalue().encode("utf-8-sig")  # Excel needs the BOM to detect UTF-8
