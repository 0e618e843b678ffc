"""Construction of a validated index and split from a recipe's `[data]` table."""

import posixpath
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np
from msgspec import structs

from dgdeploy.array_types import PathLike
from dgdeploy.config.loader import (
    convert_to_tables,
    iter_path_entries,
    load_recipe,
    override_recipe,
)
from dgdeploy.config.schema import DataConfig, Recipe, RootConfig
from dgdeploy.data.bit_depth import resolve_bit_depth
from dgdeploy.data.class_map import apply_class_map
from dgdeploy.data.datasets.registry import DATASET_REGISTRY, download_dataset
from dgdeploy.data.grouping import group_by_name
from dgdeploy.data.image_stats import scan_images
from dgdeploy.data.index import DEFAULT_DOMAIN, DatasetIndex, Sample, compute_hash64
from dgdeploy.data.issues import IssueCollector
from dgdeploy.data.readers.directory import (
    DEFAULT_LAYOUT,
    group_subdirectories,
    list_directory,
    skip_split_level,
)
from dgdeploy.data.readers.manifest import HEADINGS, list_manifests, open_manifests
from dgdeploy.data.split import Split, split_index
from dgdeploy.data.subsets import assign_subsets
from dgdeploy.data.validation import check_index, check_split
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import normalize_name
from dgdeploy.runtime.pixels import PreprocessConfig, Region, set_bit_depth
from dgdeploy.utils.filesystem import make_relative

MAX_IMAGE_COUNT = 3_000_000
MAX_CLASS_COUNT = 30_000
_FIRST_ROOT_DOMAIN = "source"  # replaces "all" if there are further roots
_FURTHER_ROOT_LAYOUT = "class"
_MANIFEST_KEYS = ("images", "encoding", *(f"{role}_column" for role in HEADINGS))


def read_split(config: DataConfig) -> Split:
    """Index, validate and split the dataset. One `DgdeployError` reports all errors."""
    issues = IssueCollector()
    _, split = build_split(config, issues)
    issues.raise_if_errors()
    assert split
    return split


def read_index(config: DataConfig) -> DatasetIndex:
    """Index and validate the dataset, for a caller that splits it in several ways."""
    issues = IssueCollector()
    index = _read_index(config, issues)
    issues.raise_if_errors()
    return index


def split_and_check(index: DatasetIndex, config: DataConfig) -> Split:
    """Split the result of `read_index`. One `DgdeployError` reports all errors."""
    issues = IssueCollector()
    split = split_index(index, config)
    check_split(split, config, issues)
    issues.raise_if_errors()
    return split


def build_split(config: DataConfig, issues: IssueCollector) -> tuple[DatasetIndex, Split | None]:
    """Index and split the dataset, adding errors to `issues` instead of raising them.

    Returns:
        The index of the readable images, and the split, or None if splitting failed.
    """
    index = _read_index(config, issues)
    if not len(index):
        return index, None
    try:
        split = split_index(index, config)
    except DgdeployError as error:
        issues.add_error(str(error))
        return index, None
    check_split(split, config, issues)
    return index, split


def list_samples(config: DataConfig, issues: IssueCollector) -> tuple[Path, list[Sample]]:
    """Return the dataset's root directory and its samples, without opening any image.

    The paths of the samples in `config.roots` are also relative to that directory.
    """
    root, samples = _list_root(config, issues)
    if domain := config.domain or (_FIRST_ROOT_DOMAIN if config.roots else None):
        # The groups keep their names, so that adding a held-out root does not change the split.
        samples = [
            sample._replace(domain=normalize_name(domain))
            if sample.domain == DEFAULT_DOMAIN
            else sample
            for sample in samples
        ]
    if config.predefined_split is not False:
        assign_subsets(samples, issues)
    for name, root_config in (config.roots or {}).items():
        samples += _list_further_root(name, root_config, root, issues)
    if len(samples) > MAX_IMAGE_COUNT:
        raise _create_image_limit_error(config)
    # After `assign_subsets`, which identifies a class directory by the label.
    samples = apply_class_map(samples, config.class_map, "data.class_map", issues)
    if config.roots:
        path_counts = Counter(sample.path for sample in samples)
        issues.add_error(
            "These files are in more than one root. Make data.root and data.roots disjoint:",
            (path for path, count in path_counts.items() if count > 1),
        )
    class_count = len({sample.label for sample in samples})
    if class_count > MAX_CLASS_COUNT:
        raise DgdeployError(
            f"{config.root} has {class_count:,} classes, which exceeds the limit of "
            f"{MAX_CLASS_COUNT:,}. Check data.layout or the label column."
        )
    return root, samples


def _list_further_root(
    name: str, root_config: RootConfig, base_directory: Path, issues: IssueCollector
) -> list[Sample]:
    """Return the samples of `[data.roots.NAME]`, with paths relative to `base_directory`."""
    config = DataConfig(**structs.asdict(root_config))
    if not config.layout and Path(config.root).is_dir():
        config = structs.replace(config, layout=_FURTHER_ROOT_LAYOUT)
    message_prefix = f"In [data.roots.{name}]: "
    root_issues = IssueCollector()
    try:
        root, samples = _list_root(config, root_issues)
    except DgdeployError as error:
        raise DgdeployError(f"{message_prefix}{error}") from error
    samples = [_qualify_domain(sample, name) for sample in samples]
    if config.predefined_split is not False:
        assign_subsets(samples, root_issues)
    issues.add_issues(root_issues, message_prefix)
    samples = apply_class_map(samples, config.class_map, f"data.roots.{name}.class_map", issues)
    # Both are resolved, because the operating system follows a link before it applies `..`.
    path_prefix = Path(make_relative(root.resolve(), base_directory.resolve())).as_posix()
    return [
        sample._replace(path=posixpath.normpath(posixpath.join(path_prefix, sample.path)))
        for sample in samples
    ]


def _qualify_domain(sample: Sample, root_name: str) -> Sample:
    """Prefix the domain with `root_name`, and also the group if its scope is the domain."""
    domain = root_name if sample.domain == DEFAULT_DOMAIN else f"{root_name}/{sample.domain}"
    group = sample.group
    if group and group.startswith(f"{sample.domain}/"):
        group = f"{root_name}/{group}"
    return sample._replace(domain=domain, group=group)


def _list_root(config: DataConfig, issues: IssueCollector) -> tuple[Path, list[Sample]]:
    """Return the image directory of `config.root` and its grouped samples."""
    root = download_dataset(config.root) if config.root in DATASET_REGISTRY else Path(config.root)
    layout = (config.layout or DEFAULT_LAYOUT) if root.is_dir() else None
    if layout:
        sample_iterator = list_directory(root, layout, issues)
        issues.add_warning(
            f"{root} is a directory, so labels come from subdirectory names and these keys are "
            "not used:",
            (f"data.{key}" for key in _MANIFEST_KEYS if getattr(config, key)),
        )
    else:
        manifests = open_manifests(config)
        for manifest in manifests:
            rows_over_limit = islice(manifest.iter_rows(), MAX_IMAGE_COUNT, None)
            if any(rows_over_limit):
                raise _create_image_limit_error(config)
        root = Path(config.images or root.parent)
        sample_iterator = list_manifests(manifests, root, config.layout, issues)
    samples = list(islice(sample_iterator, MAX_IMAGE_COUNT + 1))
    if len(samples) > MAX_IMAGE_COUNT:
        raise _create_image_limit_error(config)
    if config.predefined_split is False:
        samples = [sample._replace(subset=None) for sample in samples]
    elif layout:
        layout = skip_split_level(samples, layout)
    if not samples and not issues.errors:
        issues.add_error(f"There are no images in {config.root}. Check data.root or --data.")
    if config.group_pattern:
        group_by_name(samples, config.group_pattern, issues)
    if layout:
        group_subdirectories(samples, layout, issues)
    return root, samples


def index_samples(
    root: Path, samples: list[Sample], region: Region | None, issues: IssueCollector
) -> DatasetIndex:
    """Decode each image once to detect bad files early, and index the readable ones."""
    image_stats = scan_images(root, samples, region, issues)
    is_readable = image_stats["shape"].all(1)
    if not is_readable.all():
        samples = [samples[sample_index] for sample_index in np.flatnonzero(is_readable)]
        image_stats = image_stats[is_readable]
    groups = image_stats["pixel_hash"].copy()
    for sample_index, sample in enumerate(samples):
        if sample.group:
            groups[sample_index] = compute_hash64(sample.group.encode())
    index = DatasetIndex.from_samples(root, samples, image_stats["file_hash"], groups, image_stats)
    del samples
    # Sort by content, so that no result depends on file names or on a manifest's row order.
    return index.select_images(np.lexsort((index.group, index.pixel_hash, index.stratum)))


def _read_index(config: DataConfig, issues: IssueCollector) -> DatasetIndex:
    root, samples = list_samples(config, issues)
    index = index_samples(root, samples, config.region, issues)
    del samples
    check_index(index, issues)
    return index


def _create_image_limit_error(config: DataConfig) -> DgdeployError:
    return DgdeployError(
        f"{config.root} exceeds the limit of {MAX_IMAGE_COUNT:,} images. Train on a subset."
    )


def load_recipe_with_data(
    source: PathLike | Recipe, overrides: Iterable[str] = (), data: PathLike | None = None
) -> Recipe:
    """Load a recipe, then apply `--set` (`overrides`) and `--data` (`data`)."""
    return override_data_root(load_recipe(source, overrides), data)


def override_data_root(recipe: Recipe, data: PathLike | None) -> Recipe:
    """Point `recipe` at `data`: a copy of its dataset, or a built-in dataset's archive.

    Each other path in `[data]` follows, if it exists at the same location relative to the copy.
    """
    if data is None:
        return recipe
    root = Path(data).expanduser().resolve()
    source = DATASET_REGISTRY.get(recipe.data.root)
    if source and root.is_file() and source.url.endswith(root.suffix):
        root = download_dataset(recipe.data.root, root)
    original_root = Path(recipe.data.root)
    if not source and (root / original_root.name).is_file():  # `data` contains the manifest
        root /= original_root.name
    tables = {"data": convert_to_tables(recipe)["data"]}
    for key, table, name in iter_path_entries(tables):
        if key == "data.root":
            table[name] = str(root)
        elif not source and table[name] not in DATASET_REGISTRY:
            table[name] = _find_copied_path(table[name], original_root, root)
    changes = {f"data.{name}": value for name, value in tables["data"].items()}
    return override_recipe(recipe, changes)


def _find_copied_path(path: str, original_root: Path, copied_root: Path) -> str:
    """Return the copy of `path` that moved with `original_root`, or `path` if there is none."""
    copied_path = (copied_root / make_relative(path, original_root)).resolve()
    is_matching_pattern = "*" in copied_path.name and any(copied_path.parent.glob(copied_path.name))
    return str(copied_path) if copied_path.exists() or is_matching_pattern else path


def build_preprocess_config(recipe: Recipe, split: Split) -> PreprocessConfig:
    """Return the input size, region and bit depth of a run on `split`."""
    preprocess_config = PreprocessConfig(*recipe.model.shape, region=recipe.data.region)
    return set_bit_depth(preprocess_config, resolve_bit_depth(split, recipe.data))
