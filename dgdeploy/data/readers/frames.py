"""Indexing of a site's unlabelled frames, and reading of a person's labels for some of them."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from dgdeploy.config.schema import DataConfig
from dgdeploy.data.builder import MAX_IMAGE_COUNT, index_samples
from dgdeploy.data.grouping import merge_groups
from dgdeploy.data.index import DatasetIndex, Sample
from dgdeploy.data.issues import DataIssue, IssueCollector
from dgdeploy.data.readers.directory import get_suffix, walk_directory
from dgdeploy.data.readers.file_finder import FileFinder
from dgdeploy.data.readers.label_names import LabelMatcher
from dgdeploy.data.readers.manifest import Manifest
from dgdeploy.data.readers.video import VIDEO_SUFFIXES, extract_frames, get_frame_key
from dgdeploy.errors import DgdeployError, ImageError
from dgdeploy.formatting import (
    escape_csv_formula,
    escape_filename,
    format_count,
    format_truncated_list,
    normalize_name,
)
from dgdeploy.runtime.image_file import IMAGE_SUFFIXES
from dgdeploy.runtime.pixels import Region
from dgdeploy.utils.filesystem import compute_file_sha256, make_relative

logger = logging.getLogger(__name__)

_FRAME_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
_FILE_NAME_END = re.compile(rf"(?:{'|'.join(map(re.escape, _FRAME_SUFFIXES))})\b", re.IGNORECASE)
_MAX_REPORTED_CASES = 10


class _SiteManifest(Manifest):
    """A manifest that no recipe configures, so its errors name no `data.*` key."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, DataConfig(str(path)))

    def _iter_lines(self) -> Iterator[str]:
        try:
            yield from super()._iter_lines()
        except DgdeployError as error:
            if not isinstance(error.__cause__, UnicodeError):
                raise
            raise DgdeployError(
                f"{self.path} is not UTF-8 text. Save it as 'CSV UTF-8'."
            ) from error

    def _create_header_error(self, first_lines: list[str]) -> DgdeployError:
        return DgdeployError(f"{self.path} needs a header with the columns 'path' and 'label'.")


class _UnlabelledManifest(_SiteManifest):
    """A manifest that needs no label column, or a list with one path per line."""

    def _find_header(self, first_lines: list[str]) -> bool:
        lines = (line for line in first_lines if line.strip() and not line.startswith("#"))
        is_list = bool(_FILE_NAME_END.search(next(lines, "")))
        return is_list or super()._find_header(first_lines)

    def _match_headings(self, role: str, cells: list[str]) -> list[str]:
        return super()._match_headings("path" if role == "label" else role, cells)

    def _select_column(self, role: str) -> str | None:
        return super()._select_column(role) if role in ("path", "domain", "group") else None

    def _create_header_error(self, first_lines: list[str]) -> DgdeployError:
        return DgdeployError(
            f"{self.path} lists no images. Write one path per line, or add a column named 'path'."
        )


class FrameFinder:
    """Resolves the paths in a label file to indices into `frames`."""

    def __init__(self, frames: DatasetIndex) -> None:
        self._frames = frames
        self._file_finder = FileFinder(frames.root)
        self._index_by_path = {
            get_frame_key(path) or path: index for index, path in enumerate(frames.paths)
        }
        self._index_by_hash = {value: i for i, value in enumerate(frames.file_hash.tolist())}

    def find_frame(self, listed_path: str) -> int | None:
        """Return the index of the frame with the content of `listed_path`, or None."""
        for path in (listed_path, _unescape_csv_formula(listed_path)):
            if (index := self._index_by_path.get(get_frame_key(path) or path)) is not None:
                return index
            found_path = self._file_finder.find_file(path)
            if found_path and (self._frames.root / found_path).is_file():
                file_hash = int(compute_file_sha256(self._frames.root / found_path)[:16], 16)
                return self._index_by_hash.get(file_hash)
        return None


def read_frames(data: Path, region: Region | None = None) -> DatasetIndex:
    """Index a site's frames without labels. Unreadable files are skipped with a warning.

    Args:
        data: A directory of images and videos at any depth, a manifest, a list of paths or a video.
        region: The model's crop, within which near-duplicates are compared.

    Returns:
        One entry per distinct file. All frames of a video share a group. The only domain is named
        after `data`, unless a manifest has a domain column.

    Raises:
        DgdeployError: `data` does not exist, is an invalid manifest, or has no readable frame.
    """
    if not data.exists():
        raise DgdeployError(f"There is no directory or file at {data}. Check --data.")
    root = (data if data.is_dir() else data.parent).resolve()
    read_errors: list[str] = []
    samples = []
    for sample in _list_files(data, root, read_errors):
        try:
            samples += _expand_video(sample, root)
        except ImageError as error:
            read_errors.append(str(error))
        if len(samples) > MAX_IMAGE_COUNT:
            raise DgdeployError(
                f"{data} exceeds the limit of {MAX_IMAGE_COUNT:,} images. Pass a subset in --data."
            )
    issues = IssueCollector()
    index = index_samples(root, samples, region, issues)
    read_errors += [case for error in issues.errors for case in error.cases]
    if not len(index):
        raise DgdeployError(_format_cases(f"There are no readable images in {data}.", read_errors))
    if read_errors:
        summary = f"Skipped {format_count(len(read_errors), 'unreadable file')} in {data}:"
        logger.warning(_format_cases(summary, read_errors))
    index = replace(index, group=merge_groups(index, near_duplicates=True))
    _, first_indices = np.unique(index.file_hash, return_index=True)
    return index.select_images(np.sort(first_indices))


def read_frame_labels(path: Path, frames: DatasetIndex, classes: tuple[str, ...]) -> dict[int, str]:
    """Read a person's labels for some of `frames`. Rows with an empty label are skipped.

    Args:
        path: A CSV file with the columns `path` and `label`, whose paths start from `frames.root`.
        frames: The whole result of `read_frames`.
        classes: The model's classes. A label that matches none of them names a new class.

    Returns:
        The class name by index into `frames`.

    Raises:
        DgdeployError: The file has no label, or a labelled row names an unknown frame, contradicts
            another row or has a likely typo.
    """
    rows = [row for row in read_label_rows(path) if row[2]]
    if not rows:
        raise DgdeployError(f"{path} has no labels. Fill in its label column, and save it as CSV.")
    frame_finder = FrameFinder(frames)
    matcher = LabelMatcher(classes)
    labels: dict[int, str] = {}
    errors = []
    for line_number, listed_path, label in rows:
        try:
            name = matcher.match_label(label if label in classes else _unescape_csv_formula(label))
        except DgdeployError as error:
            errors.append(f"line {line_number}: {error}")
            continue
        frame_index = frame_finder.find_frame(listed_path)
        if frame_index is None:
            errors.append(
                f"line {line_number}: '{listed_path}' is not a readable frame of --data. "
                f"Paths start from {frames.root}."
            )
        elif labels.setdefault(frame_index, name) != name:
            errors.append(
                f"line {line_number}: '{listed_path}' is labelled '{name}', but an earlier row "
                f"labels the same image '{labels[frame_index]}'."
            )
    if errors:
        raise DgdeployError(_format_cases(f"Correct these rows of {path}:", errors))
    if new_counts := Counter(name for name in labels.values() if name not in classes):
        names = (f"'{name}' ({format_count(count, 'image')})" for name, count in new_counts.items())
        logger.warning(f"{path} names new classes: {format_truncated_list(names)}.")
    return labels


def read_label_rows(path: Path) -> list[tuple[int, str, str]]:
    """Return the line number, path and label of each row of the label file at `path`.

    Raises:
        DgdeployError: The file does not exist, or lacks the column `path` or `label`.
    """
    if not path.is_file():
        raise DgdeployError(f"There is no label file at {path}.")
    manifest = _SiteManifest(path)
    return [(number, cells["path"], cells["label"]) for number, cells in manifest.iter_rows()]


def _list_files(data: Path, root: Path, read_errors: list[str]) -> Iterator[Sample]:
    """Yield the images and videos of `data`, and add missing files to `read_errors`."""
    site = data.resolve().name if data.is_dir() else data.stem
    site = normalize_name(escape_filename(site))
    if data.is_dir():
        for path in walk_directory(data):
            if get_suffix(path) in _FRAME_SUFFIXES:
                yield Sample(path, None, site)
        return
    if get_suffix(data.name) in _FRAME_SUFFIXES:
        yield Sample(data.name, None, site)
        return
    file_finder = FileFinder(root)
    for line_number, cells in _UnlabelledManifest(data).iter_rows():
        listed_path = cells["path"]
        found_path = file_finder.find_file(listed_path) or file_finder.find_file(
            _unescape_csv_formula(listed_path.strip('"'))
        )
        if found_path:
            domain = normalize_name(cells.get("domain") or site)
            yield Sample(found_path, None, domain, group=cells.get("group") or None)
        else:
            read_errors.append(f"line {line_number}: '{listed_path}' is not under {root}.")


def _expand_video(sample: Sample, root: Path) -> list[Sample]:
    """Return the frames of `sample` in one group if it is a video, and otherwise `sample`."""
    if get_suffix(sample.path) not in VIDEO_SUFFIXES:
        return [sample]
    frame_paths = [
        Path(make_relative(path, root)).as_posix() for path in extract_frames(root / sample.path)
    ]
    return [
        sample._replace(path=path, group=sample.group or get_frame_key(frame_paths[0]))
        for path in frame_paths
    ]


def _unescape_csv_formula(text: str) -> str:
    """Invert `escape_csv_formula`. Excel keeps its apostrophe when it saves a file."""
    return text[1:] if escape_csv_formula(text[1:]) == text else text


def _format_cases(summary: str, cases: list[str]) -> str:
    return DataIssue(summary, cases).format_message(_MAX_REPORTED_CASES)
