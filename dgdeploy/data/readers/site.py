"""Indexing of images outside a run: a new site's, or a test set for comparing models."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from dgdeploy.config.loader import load_recipe
from dgdeploy.config.schema import DataConfig
from dgdeploy.data.builder import index_samples, read_index
from dgdeploy.data.class_map import format_class_map_hint
from dgdeploy.data.grouping import merge_groups
from dgdeploy.data.index import DEFAULT_DOMAIN, DatasetIndex, Sample
from dgdeploy.data.issues import IssueCollector
from dgdeploy.data.readers.directory import get_suffix, walk_directory
from dgdeploy.data.readers.file_finder import casefold_name
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_truncated_list
from dgdeploy.runtime.image_file import IMAGE_SUFFIXES


def read_labelled(data: Path, layout: str | None, classes: Collection[str] = ()) -> DatasetIndex:
    """Index a directory, manifest or recipe, grouping near-duplicates as training does.

    `classes` identify the label level of a recipe's `data.root`, if the recipe has no layout.
    """
    if data.suffix == ".toml":
        config = load_recipe(data, [f"data.layout={layout}"] if layout else []).data
        if not config.layout and Path(config.root).is_dir():
            config = structs.replace(config, layout=_infer_recipe_layout(config, classes))
    else:
        config = DataConfig(str(data.resolve()), layout)
    index = read_index(config)
    return replace(index, group=merge_groups(index, config.near_duplicates == "group"))


def read_site(
    data: Path, classes: tuple[str, ...], layout: str | None, labels: bool
) -> DatasetIndex:
    """Return `read_images`, with any labels encoded as indices into `classes`.

    Raises:
        DgdeployError: `data` has a class that is not in `classes`.
    """
    index = read_images(data, classes, layout, labels)
    if not index.has_labels:
        return index
    if unknown_classes := [name for name in index.classes if name not in classes]:
        raise DgdeployError(
            f"The model does not know these classes in {data}: "
            f"{format_truncated_list(unknown_classes)}. It knows "
            f"{format_truncated_list(classes)}. Check --layout, or add --no-labels. "
            + format_site_class_map_hint(data, unknown_classes, classes)
        )
    return index.with_classes(classes)


def list_parent_names(index: DatasetIndex) -> list[str]:
    """Return the names of the subdirectories that directly contain the images of `index`."""
    return sorted({path.split("/")[-2] for path in index.paths if "/" in path})


def format_site_class_map_hint(
    data: Path, unknown_classes: Iterable[str], classes: Iterable[str]
) -> str:
    """Return the end of an error: the recipe that maps the `unknown_classes` of `data`."""
    if data.suffix != ".toml":
        return format_class_map_hint(unknown_classes, classes, data.as_posix())
    # If the recipe's map produced an unknown name, the entry to correct has the original key.
    class_map = load_recipe(data).data.class_map or {}
    key_by_value = {value: key for key, value in class_map.items()}
    keys = [key_by_value.get(name, name) for name in unknown_classes]
    return format_class_map_hint(keys, classes)


def read_images(
    data: Path, classes: Collection[str], layout: str | None, labels: bool
) -> DatasetIndex:
    """Index the `--data` of `verify` or `compare`.

    Args:
        data: A directory, a manifest or a recipe.
        classes: The class names that identify the label level of a directory.
        layout: What each directory level represents. By default, it is inferred from `classes`.
        labels: Whether to read labels.

    Returns:
        The images. `has_labels` is False if `labels` is False or no directory matches a class.

    Raises:
        DgdeployError: If `data` has no images, or its layout is ambiguous.
    """
    if data.is_dir() and not (layout and labels):
        paths = _list_image_paths(data)
        if not paths:
            raise DgdeployError(f"There are no images under {data}.")
        layout = _infer_layout(data, paths, classes) if labels else None
        if not layout:
            return _rename_default_domain(_index_unlabelled_images(data, paths), data)
    index = _rename_default_domain(read_labelled(data, layout, classes), data)
    return index if labels else index.without_labels()


def _list_image_paths(directory: Path) -> list[str]:
    return [path for path in walk_directory(directory) if get_suffix(path) in IMAGE_SUFFIXES]


def _infer_recipe_layout(config: DataConfig, classes: Collection[str]) -> str | None:
    """Return the layout of a recipe's directory, or None if the default layout applies."""
    paths = _list_image_paths(Path(config.root))
    levels = _find_class_levels(paths, [*classes, *(config.class_map or {})])
    if len(levels) == 1:
        return _format_layout(levels.pop())
    return "class" if all(path.count("/") <= 1 for path in paths) else None


def _find_class_levels(paths: list[str], classes: Iterable[str]) -> set[int]:
    """Return the directory levels of `paths` that have a name in `classes`."""
    class_names = {casefold_name(name) for name in classes}
    return {
        level
        for path in paths
        for level, name in enumerate(path.split("/")[:-1])
        if casefold_name(name) in class_names
    }


def _infer_layout(data: Path, paths: list[str], classes: Collection[str]) -> str | None:
    """Return the layout whose class level has names in `classes`, or None if no level does."""
    levels = _find_class_levels(paths, classes)
    if len(levels) > 1:
        raise DgdeployError(
            f"Directories at several levels of {data} are named like the model's classes. Specify "
            "which level contains the labels, as in --layout domain/class, or add verify's "
            "--no-labels."
        )
    return _format_layout(levels.pop()) if levels else None


def _format_layout(level: int) -> str:
    """Return the layout whose class is at the directory `level`, counted from 0."""
    if level == 0:
        return "class"
    skipped_levels = ["*"] * (level - 1)
    return "/".join(["domain", *skipped_levels, "class"])


def _index_unlabelled_images(data: Path, paths: list[str]) -> DatasetIndex:
    samples = [Sample(path, None) for path in paths]
    issues = IssueCollector()
    index = index_samples(data, samples, None, issues)
    issues.raise_if_errors()
    return replace(index, group=merge_groups(index, near_duplicates=True))


def _rename_default_domain(index: DatasetIndex, data: Path) -> DatasetIndex:
    """Name the domain after `data` if the index has only the default domain."""
    return index.as_domain(data.resolve().stem) if index.domains == (DEFAULT_DOMAIN,) else index
