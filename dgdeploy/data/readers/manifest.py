"""Listing of images from a CSV manifest or a `path label` list file."""

import csv
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dgdeploy.config.schema import DataConfig
from dgdeploy.data.index import DEFAULT_DOMAIN, Sample
from dgdeploy.data.issues import IssueCollector
from dgdeploy.data.readers.directory import Layout, get_suffix
from dgdeploy.data.readers.file_finder import FileFinder, casefold_name
from dgdeploy.data.subsets import count_subsets
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_suggestion, format_truncated_list, normalize_name
from dgdeploy.runtime.image_file import IMAGE_SUFFIXES

ManifestRow = tuple[int, dict[str, str]]

# The headings that need no `data.*_column`, without case, spaces or punctuation.
HEADINGS = {
    "path": ("path", "file", "filename", "filepath", "image", "imagepath", "imagename"),
    "label": ("label", "class", "classname", "category", "species"),
    "domain": ("domain", "site", "camera", "location", "line"),
    "context": ("context",),
    "group": ("group", "clip", "burst", "sequence", "seqid"),
    "split": ("split", "subset", "set", "partition"),
}
# Used only if no heading is in `HEADINGS`: its names and these, with an optional suffix.
_SECONDARY_HEADINGS = {
    "domain": ("cam", "station", "hospital"),
    "group": ("seq", "video", "patient", "subject", "lesion"),
    "split": ("datasplit", "usage"),
}
_HEADING_SUFFIXES = ("", "id", "name", "no", "nr", "num", "number")
_DELIMITERS = ",;\t|"
_DELIMITER_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "'|'", " ": "spaces"}
# A label may contain spaces only if the separator before it is not a space.
_LIST_LINE = re.compile(
    rf'"?(?P<path>[^"]+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))"?'
    r'(?: *[,;\t] *"?(?P<words>[^\t",;]+)"?| +(?P<word>[^\s",;]+))',
    re.IGNORECASE,
)
_REQUIRED_ROLES = ("path", "label", "domain")  # their cells must not be empty
_MAX_HEADER_LINE_NUMBER = 50
_MAX_LINE_LENGTH = 100_000
_MAX_REPORTED_PATH_LENGTH = 300


class _ParsedLine(NamedTuple):
    """A line split by one candidate delimiter."""

    line_number: int
    delimiter: str
    cells: list[str]


class Manifest:
    """A table with a header or numbered columns, or a list of `path label` lines."""

    def __init__(self, path: Path, config: DataConfig) -> None:
        self.path = path
        self._config = config
        self.columns: dict[str, str] = {}
        """The heading that gives each of path, label, domain, context, group and split."""
        self.headings: list[str] = []
        self._delimiter = ","
        self._header_line = 0
        if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods", ".numbers"):
            raise DgdeployError(f"{path} is a workbook. Save its sheet as 'CSV UTF-8'.")
        first_lines = list(islice(self._iter_lines(), _MAX_HEADER_LINE_NUMBER))
        if self._find_header(first_lines) or self._find_numbered_columns(first_lines):
            for role in HEADINGS:
                if heading := self._select_column(role):
                    self.columns[role] = heading
        elif not _parse_list_line(next(filter(_has_content, first_lines), "")):
            raise self._create_header_error(first_lines)

    def list_unused_columns(self) -> list[str]:
        """Return the headings of the columns that have no role."""
        return [name for name in self.headings if name and name not in self.columns.values()]

    def iter_rows(self) -> Iterator[ManifestRow]:
        """Yield the line number and the cells, keyed by role, of each non-blank row."""
        if not self.columns:
            for number, line in enumerate(self._iter_lines(), 1):
                if _has_content(line):
                    yield number, _parse_list_line(line) or {"path": line.strip(), "label": ""}
            return
        column_indices = {
            role: self.headings.index(heading) for role, heading in self.columns.items()
        }
        data_lines = islice(self._iter_lines(), self._header_line, None)
        lines = (line.rstrip(" \n") + "\n" for line in data_lines)
        # Without strict=True, an unmatched quote silently merges the following rows into one cell.
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                number = self._header_line + reader.line_num
                cells = [cell.strip() for cell in row]
                if any(cells[len(self.headings) :]):
                    raise DgdeployError(
                        f"Line {number} of {self.path} has more cells than the first line, "
                        f"with {_DELIMITER_NAMES[self._delimiter]} as the separator. Put double "
                        f"quotes around a cell that contains {self._delimiter!r}."
                    )
                if self._delimiter == " " and any(cells) and len(cells) < len(self.headings):
                    raise DgdeployError(
                        f"Line {number} of {self.path} has fewer cells than the first line, with "
                        'spaces as the separator. Write an empty cell as "", and put double '
                        "quotes around a heading that contains a space."
                    )
                cells += [""] * (len(self.headings) - len(cells))
                if any(cells) and cells != self.headings:  # pasted tables repeat their header
                    yield number, {role: cells[index] for role, index in column_indices.items()}
        except csv.Error as error:
            raise DgdeployError(
                f"Cannot read {self.path} up to line {self._header_line + reader.line_num}: "
                f"{error}. Look for a double quote that does not end its cell."
            ) from error

    def _iter_lines(self) -> Iterator[str]:
        encoding = self._config.encoding or "utf-8"
        try:
            with self.path.open(encoding=encoding) as file:
                while line := file.readline(_MAX_LINE_LENGTH):
                    if len(line) == _MAX_LINE_LENGTH:
                        raise DgdeployError(
                            f"{self.path} has a line that exceeds the limit of "
                            f"{_MAX_LINE_LENGTH:,} characters. List one image per line."
                        )
                    if "\0" in line:
                        raise UnicodeError
                    yield line.removeprefix("\ufeff")
        except UnicodeError as error:
            raise DgdeployError(
                f"{self.path} is not {encoding} text. Save it as 'CSV UTF-8', or set data.encoding "
                "(Excel's 'CSV' is often 'cp1252', and its 'Unicode Text' is 'utf-16')."
            ) from error
        except LookupError as error:
            raise DgdeployError(f"data.encoding = '{encoding}' is not an encoding.") from error

    def _find_header(self, first_lines: list[str]) -> bool:
        for number, delimiter, cells in _iter_parsed_lines(first_lines):
            if delimiter == " " and not _is_space_separated(first_lines[number:]):
                continue
            has_label = self._match_headings("label", cells) or self._get_column_number("label")
            if self._match_headings("path", cells) and has_label:
                self.headings = cells
                self._delimiter = delimiter
                self._header_line = number
                return True
        return False

    def _find_numbered_columns(self, first_lines: list[str]) -> bool:
        """Find the first data row of a table whose path column is given by number."""
        path_number = self._get_column_number("path")
        if path_number is None:
            return False
        parsed_lines = [
            row
            for row in _iter_parsed_lines(first_lines)
            if len(row.cells) >= max(2, path_number)
            and _has_content(first_lines[row.line_number - 1])
        ]
        if not parsed_lines:
            return False
        with_suffix = (
            row for row in parsed_lines if get_suffix(row.cells[path_number - 1]) in IMAGE_SUFFIXES
        )
        number, self._delimiter, cells = next(with_suffix, parsed_lines[0])
        if _normalize_heading(cells[path_number - 1]) in _list_secondary_headings("path"):
            number += 1
        self._header_line = number - 1
        self.headings = [str(position + 1) for position in range(len(cells))]
        for line_number, delimiter, header in parsed_lines:
            is_previous_line = (line_number, delimiter) == (number - 1, self._delimiter)
            if is_previous_line and all(header) and len(set(header)) == len(cells):
                self.headings = header
        return True

    def _get_configured_column(self, role: str) -> str | None:
        column = getattr(self._config, f"{role}_column")
        return None if column is None else str(column)

    def _get_column_number(self, role: str) -> int | None:
        configured_column = self._get_configured_column(role) or ""
        if configured_column.isdecimal() and int(configured_column) > 0:
            return int(configured_column)
        return None

    def _match_headings(self, role: str, cells: list[str]) -> list[str]:
        configured_column = self._get_configured_column(role)
        if configured_column == "":  # disables the role
            return []
        if configured_column is not None:
            if cells is not self.headings and self._get_column_number(role):
                return []  # a data row may contain the number, so it does not identify a header
            expected_heading = _normalize_heading(configured_column)
            return [cell for cell in cells if _normalize_heading(cell) == expected_heading]
        assigned_headings = {
            _normalize_heading(self._get_configured_column(other_role) or "")
            for other_role in HEADINGS
        }
        for other_role in HEADINGS:
            if (number := self._get_column_number(other_role)) and number <= len(cells):
                assigned_headings.add(_normalize_heading(cells[number - 1]))
        for names in ({role}, set(HEADINGS[role]), _list_secondary_headings(role)):
            available_names = names - assigned_headings
            matches = [cell for cell in cells if _normalize_heading(cell) in available_names]
            if matches:
                return matches
        return []

    def _select_column(self, role: str) -> str | None:
        matches = self._match_headings(role, self.headings)
        if not matches and (number := self._get_column_number(role)):
            matches = self.headings[number - 1 : number]
        if not matches and role == "label" and not self._get_configured_column(role):
            raise DgdeployError(f"Set data.label_column to the label's column in {self.path}.")
        if len(matches) > 1:
            raise DgdeployError(
                f"The {role} in {self.path} could be any of the columns "
                f"{format_truncated_list(matches)}. "
                f"Name one in data.{role}_column; no other may have the same heading."
            )
        if not matches and (configured_column := self._get_configured_column(role)):
            raise DgdeployError(
                f"data.{role}_column = '{configured_column}' is not a column of {self.path}. "
                + format_suggestion(configured_column, self.headings)
            )
        return matches[0] if matches else None

    def _create_header_error(self, first_lines: list[str]) -> DgdeployError:
        parsed_lines = [
            row for row in _iter_parsed_lines(first_lines) if len(row.cells) > 1 and any(row.cells)
        ]
        if not any(map(_has_content, first_lines)):
            return DgdeployError(f"{self.path} is empty. It should list images and their labels.")
        if not parsed_lines:
            return DgdeployError(
                f"{self.path} has one column. Separate each path from its label with a comma, a "
                "semicolon, a tab, '|' or spaces."
            )
        delimited = [row for row in parsed_lines if row.delimiter != " "]
        _, delimiter, cells = max(delimited or parsed_lines, key=lambda row: len(row.cells))
        roles = [role for role in ("path", "label") if not self._match_headings(role, cells)]
        keys = " and ".join(f"data.{role}_column" for role in roles)
        return DgdeployError(
            f"With {_DELIMITER_NAMES[delimiter]} as the separator, found no {' or '.join(roles)} "
            f"column in {self.path}, among: {format_truncated_list(cells, 20)}. Set "
            f"{keys} to the heading or to the column number (the first is 1), "
            "or add a header such as 'path,label,domain'."
        )


def open_manifests(config: DataConfig) -> list[Manifest]:
    """Open the manifest at `data.root`, or all manifests that match it as a glob pattern."""
    root = Path(config.root)
    paths = [root] if root.is_file() else sorted(filter(Path.is_file, root.parent.glob(root.name)))
    if not paths:
        raise DgdeployError(f"There is no directory or file at {root}. Check data.root or --data.")
    return [Manifest(path, config) for path in paths]


def list_manifests(
    manifests: list[Manifest], image_directory: Path, layout: str | None, issues: IssueCollector
) -> Iterator[Sample]:
    """Yield each listed image once. `layout` supplies from its path what no column gives."""
    parsed_layout = Layout(layout) if layout else None
    file_finder = FileFinder(image_directory)
    sample_by_path: dict[str, Sample] = {}
    for manifest in manifests:
        issues.add_warning(
            f"These columns of {manifest.path.name} are not used. If one gives the domain, group "
            "or split, name it in data.domain_column, data.group_column or data.split_column:",
            manifest.list_unused_columns(),
        )
    names_are_subsets = count_subsets(manifest.path.stem for manifest in manifests) > 1
    for file, number, cells in _iter_all_rows(manifests):
        location = [f"{file.name} line {number}: {cells['path'][:_MAX_REPORTED_PATH_LENGTH]}"]
        values = {}
        if parsed_layout:
            posix_path = cells["path"].replace("\\", "/").removeprefix("./")
            values = parsed_layout.parse_path(posix_path) or {}
        values |= {role: normalize_name(cell) for role, cell in cells.items() if role != "path"}
        if parsed_layout and "domain" in parsed_layout.levels and "domain" not in values:
            issues.add_error(
                f"These paths have fewer directories than data.layout = '{layout}':", location
            )
        elif empty_roles := [role for role in _REQUIRED_ROLES if cells.get(role) == ""]:
            issues.add_error(
                f"These rows have no {empty_roles[0]}. Fill it in, or remove them:", location
            )
        elif (path := file_finder.find_file(cells["path"])) is None:
            issues.add_error(
                f"These files are not under {image_directory}. Correct the rows, or set "
                "data.images to the directory that the paths start from:",
                location,
            )
        else:
            subset = values.get("split") or (file.stem if names_are_subsets else None)
            sample = Sample(
                path=path,
                label=values["label"],
                domain=values.get("domain", DEFAULT_DOMAIN),
                context=values.get("context") or None,
                group=values.get("group") or None,
                subset=subset,
            )
            first_sample = sample_by_path.setdefault(path, sample)
            if first_sample is sample:
                yield sample
            elif first_sample == sample:
                issues.add_warning("These rows repeat earlier ones, and count once:", location)
            else:
                issues.add_error(
                    "These rows contradict an earlier row. Keep one row per file:", location
                )


def _iter_all_rows(manifests: list[Manifest]) -> Iterator[tuple[Path, int, dict[str, str]]]:
    for manifest in manifests:
        for number, cells in manifest.iter_rows():
            yield manifest.path, number, cells


def _iter_parsed_lines(lines: list[str]) -> Iterator[_ParsedLine]:
    """Yield each line split by each delimiter. Spaces are tried last: titles contain them."""
    for delimiters in (_DELIMITERS, " "):
        for number, line in enumerate(lines, 1):
            if delimiters == " " and line.startswith("#"):
                continue
            for delimiter in delimiters:
                text = line.rstrip(" \n")
                cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
                yield _ParsedLine(number, delimiter, [cell.strip() for cell in cells])


@cache
def _list_secondary_headings(role: str) -> set[str]:
    names = HEADINGS[role] + _SECONDARY_HEADINGS.get(role, ())
    headings = {name + suffix for name in names for suffix in _HEADING_SUFFIXES}
    return headings - {"linenumber", "lineno", "linenum", "linenr"}  # may count the rows


def _is_space_separated(lines: list[str]) -> bool:
    """Whether the first data line has spaces, and no tab, between its columns."""
    line = next(filter(_has_content, lines), "")
    return " " in line.strip() and "\t" not in line


def _parse_list_line(line: str) -> dict[str, str] | None:
    """Parse a list file's line. A path may contain spaces, so its extension marks its end."""
    match = _LIST_LINE.fullmatch(line.strip())
    return {"path": match["path"], "label": match["words"] or match["word"]} if match else None


def _has_content(line: str) -> bool:
    return bool(line.strip(" \t\n,;")) and not line.startswith("#")


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", casefold_name(heading))
