"""Listing of images whose directory names give their labels."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from dgdeploy.array_types import PathLike
from dgdeploy.data.index import DEFAULT_DOMAIN, Sample, sort_naturally
from dgdeploy.data.issues import IssueCollector
from dgdeploy.data.subsets import count_subsets, parse_subset
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import normalize_name
from dgdeploy.runtime.image_file import IMAGE_SUFFIXES

DEFAULT_LAYOUT = "domain/class"
_LEVEL_NAMES = ("domain", "class", "context", "group")
_IGNORED_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
# Unsupported formats that a user may expect to be part of the dataset.
_UNSUPPORTED_SUFFIXES = frozenset(
    {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".raw", ".rw2", ".dcm", ".exr"}
    | {".jp2", ".jxl", ".psd", ".svg", ".tga", ".avi", ".mkv", ".mov", ".mp4", ".zip"}
)
_MIN_GROUP_DIRECTORY_COUNT = 5  # fewer are more likely batches or categories than clips


def find_images(directory: Path) -> Iterator[Path]:
    """Yield the images under `directory` in natural order, skipping hidden and system files."""
    return (
        directory / path for path in walk_directory(directory) if get_suffix(path) in IMAGE_SUFFIXES
    )


def walk_directory(
    directory: Path, _prefix: str = "", _ancestors: frozenset[Path] = frozenset()
) -> Iterator[str]:
    """Yield the relative POSIX path of each file, skipping hidden and system files."""
    resolved_path = directory.resolve()
    if resolved_path in _ancestors:  # a symlink cycle
        return
    with os.scandir(directory) as listing:
        is_directory = {child.name: child.is_dir() for child in listing}
    for name in sort_naturally(is_directory):
        if name.startswith(".") or name in _IGNORED_NAMES:
            continue
        if not is_directory[name]:
            yield _prefix + name
        elif (
            name != "runs" or not (directory / name / "latest").is_file()
        ):  # skip dgdeploy's output
            yield from walk_directory(
                directory / name, f"{_prefix}{name}/", _ancestors | {resolved_path}
            )


def get_suffix(path: str) -> str:
    """Return the extension of `path` in lower case."""
    return path[path.rfind(".") :].lower()


class Layout:
    """The meaning of a path's leading directories, as in `domain/class`. `*` skips a level."""

    def __init__(self, text: str) -> None:
        self.levels = text.lower().replace("\\", "/").replace(" ", "").strip("/").split("/")
        names = [level for level in self.levels if level != "*"]
        if len(set(names) & set(_LEVEL_NAMES)) != len(names):
            raise DgdeployError(
                f"data.layout = '{text}' is invalid. Name each directory level, as in "
                f"'domain/class' or 'class/domain', from: {', '.join(_LEVEL_NAMES)}, and * to "
                f"skip one."
            )

    def parse_path(self, path: str) -> dict[str, str] | None:
        """Return the directory name at each level, or None if `path` has too few levels."""
        directories = path.split("/")[:-1]
        if len(directories) < len(self.levels):
            return None
        names = dict(zip(self.levels, map(normalize_name, directories), strict=False))
        if "group" in names:  # group names are unique only within a domain
            names["group"] = f"{names.get('domain', DEFAULT_DOMAIN)}/{names['group']}"
        return names


def list_directory(root: Path, layout: str, issues: IssueCollector) -> Iterator[Sample]:
    """Yield the images under `root`, reading their labels from their paths by `layout`."""
    parsed_layout = Layout(layout)
    if "class" not in parsed_layout.levels:
        raise DgdeployError(f"data.layout = '{layout}' needs a class level, as in 'domain/class'.")
    for path in walk_directory(root):
        if get_suffix(path) in _UNSUPPORTED_SUFFIXES:
            issues.add_warning(
                "These formats are not supported. Convert them to JPEG or PNG:", [path]
            )
        elif get_suffix(path) not in IMAGE_SUFFIXES:
            continue
        elif names := parsed_layout.parse_path(path):
            yield _create_sample(path, names)
        else:
            issues.add_error(
                f"data.layout = '{layout}' expects images {len(parsed_layout.levels)} directories "
                f"below {root}, but these are less deeply nested. Move them, or change "
                "data.layout:",
                [path],
            )


def _create_sample(path: str, names: dict[str, str]) -> Sample:
    domain = names.get("domain", DEFAULT_DOMAIN)
    return Sample(path, names["class"], domain, names.get("context"), names.get("group"))


def skip_split_level(samples: list[Sample], layout: str) -> str:
    """Read the classes one level lower if `layout` has taken `train` and `test` for classes.

    Args:
        samples: The result of `list_directory`, modified in place.
        layout: `data.layout`.

    Returns:
        The layout that the samples now follow.

    Raises:
        DgdeployError: There is no lower level.
    """
    labels = {sample.label for sample in samples if sample.label is not None}
    if count_subsets(labels) < 2 or not all(map(parse_subset, labels)):
        return layout
    corrected_layout = "/".join(Layout(layout).levels).replace("class", "*/class")
    parsed_layout = Layout(corrected_layout)
    for sample_index, sample in enumerate(samples):
        if not (names := parsed_layout.parse_path(sample.path)):
            raise DgdeployError(
                f"data.layout = '{layout}' reads '{sample.label}' in {sample.path} as a class, but "
                "it is part of a train/test split. Write * for that level in data.layout, or set "
                "data.predefined_split = false."
            )
        samples[sample_index] = _create_sample(sample.path, names)
    return corrected_layout


def group_subdirectories(samples: list[Sample], layout: str, issues: IssueCollector) -> None:
    """Group `samples` in place by the subdirectory below the last level of `layout`."""
    depth = len(Layout(layout).levels)
    indices_by_parent: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for sample_index, sample in enumerate(samples):
        parts = sample.path.split("/")
        if sample.group is None and len(parts) > depth + 1:
            indices_by_parent["/".join(parts[:depth])][normalize_name(parts[depth])].append(
                sample_index
            )
    for parent, subdirectories in indices_by_parent.items():
        if len(subdirectories) >= _MIN_GROUP_DIRECTORY_COUNT:
            for name, indices in subdirectories.items():
                for sample_index in indices:
                    samples[sample_index] = samples[sample_index]._replace(
                        group=f"{samples[sample_index].domain}/{name}"
                    )
        elif len(subdirectories) > 1 and not all(map(parse_subset, subdirectories)):
            issues.add_warning(
                "These directories have too few subdirectories to infer groups. If each is one "
                f"clip, burst or part, set data.layout = '{layout}/group':",
                [parent],
            )


def expand_image_paths(paths: Iterable[PathLike]) -> Iterator[Path]:
    """Replace each directory in `paths` with its images. An empty one raises immediately."""
    input_paths = [Path(path) for path in paths]
    for input_path in input_paths:
        if input_path.is_dir() and not any(find_images(input_path)):
            raise DgdeployError(f"There are no images under {input_path}.")
    return chain.from_iterable(
        find_images(input_path) if input_path.is_dir() else [input_path]
        for input_path in input_paths
    )
