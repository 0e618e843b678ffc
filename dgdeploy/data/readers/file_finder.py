"""Resolution of the paths in a manifest to files on disk."""

import os
from collections import defaultdict
from functools import cache
from pathlib import Path

from dgdeploy.data.readers.directory import get_suffix
from dgdeploy.formatting import normalize_name
from dgdeploy.runtime.image_file import IMAGE_SUFFIXES


class FileFinder:
    """Resolves paths that differ in separator, case or Unicode form, or lack the extension."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._get_listing = cache(self._list_directory)

    def find_file(self, listed_path: str) -> str | None:
        """Return `listed_path` as spelled on disk, or None unless exactly one file matches."""
        path = os.path.normpath(listed_path.replace("\\", "/")).replace(os.sep, "/")
        if os.path.isfile(os.path.join(self._root, path)):  # noqa: PTH113, PTH118 (pathlib is slow)
            return path
        resolved_path = "/" if path.startswith("/") else ""
        for name in path.strip("/").split("/"):
            if name == "..":
                matches = [name]
            else:
                matches = self._get_listing(resolved_path).get(casefold_name(name), [])
            if name in matches:
                resolved_path += f"{name}/"
            elif len(matches) == 1:
                resolved_path += f"{matches[0]}/"
            else:
                return None
        return resolved_path.removesuffix("/")

    def _list_directory(self, relative_path: str) -> dict[str, list[str]]:
        """Map each case-folded name, with and without an image extension, to the actual names."""
        directory = self._root / relative_path
        if not directory.is_dir():
            return {}
        names = defaultdict(list)
        for name in os.listdir(directory):  # noqa: PTH208
            names[casefold_name(name)].append(name)
            if get_suffix(name) in IMAGE_SUFFIXES:
                names[casefold_name(name.rpartition(".")[0])].append(name)
        return names


def casefold_name(name: str) -> str:
    """Return `name` normalized and case-folded, for case-insensitive comparison."""
    return normalize_name(name).casefold()
