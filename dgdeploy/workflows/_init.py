"""The `init` workflow: write a recipe for an image directory or a manifest."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from dgdeploy.array_types import PathLike
from dgdeploy.config.loader import load_recipe, override_recipe, with_held_out
from dgdeploy.config.schema import DataConfig, Recipe, get_default_size
from dgdeploy.config.template import render_recipe_template
from dgdeploy.data.builder import list_samples
from dgdeploy.data.image_stats import scan_images
from dgdeploy.data.index import sort_naturally
from dgdeploy.data.issues import IssueCollector
from dgdeploy.data.readers.directory import get_suffix, walk_directory
from dgdeploy.data.readers.file_finder import FileFinder
from dgdeploy.data.readers.manifest import Manifest, open_manifests
from dgdeploy.data.subsets import count_subsets
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import escape_filename, format_suggestion, format_truncated_list
from dgdeploy.runtime.image_file import IMAGE_SUFFIXES
from dgdeploy.runtime.pixels import Region
from dgdeploy.utils import filesystem

_SCANNED_IMAGE_COUNT = 200
_SIZE_STEP = 32
_MAX_SIZE_STEPS = 32
_MIN_REDUCTION_TO_NOTE = 3
_PROBED_ROW_COUNT = 20


class InitResult(msgspec.Struct, frozen=True):
    """A summary of the dataset, and the path of the recipe that `init` wrote."""

    recipe: Path
    images: int
    classes: list[str]
    domains: list[str]
    shape: tuple[int, int]
    """The height and width of a typical image, or of its region."""
    size: tuple[int, int]
    reduction: float
    """The downscaling factor from `shape` to `size`."""
    notes: list[str]


def init(
    data: PathLike,
    *,
    layout: str | None = None,
    held_out: Iterable[str] = (),
    out: PathLike = "recipe.toml",
    overrides: Iterable[str] = (),
) -> InitResult:
    """Inspect an image directory or a manifest, and write a commented recipe for it.

    Args:
        data: A directory of images, a CSV manifest or a list file.
        layout: What each directory level represents. Needed if there is more than one level,
            not counting `train`, `val` and `test`.
        held_out: Domains to score but not train on.
        out: The recipe's file, which must not exist.
        overrides: Values for the recipe, each `table.key=value`.

    Returns:
        The recipe's path, the dataset's summary and the proposed input size.

    Raises:
        DgdeployError: `out` exists, the layout is ambiguous, or no image is readable.
    """
    out = Path(out)
    if out.exists():
        raise DgdeployError(f"{out} exists already. Choose another --out, or remove it.")
    overrides = list(overrides)
    data_config = DataConfig(str(Path(data).expanduser().resolve()), layout, tuple(held_out))
    recipe, notes = _infer_data_config(load_recipe(Recipe(data_config), overrides))

    issues = IssueCollector()
    root, samples = list_samples(recipe.data, issues)
    stride = max(1, math.ceil(len(samples) / _SCANNED_IMAGE_COUNT))
    image_stats = scan_images(root, samples[::stride], None, issues)
    is_readable = image_stats["shape"].all(1)
    if not is_readable.any():
        issues.raise_if_errors()
    domains = sort_naturally({sample.domain for sample in samples})
    for name in recipe.data.held_out:
        if name not in domains and name not in (recipe.data.roots or {}):
            hint = format_suggestion(name, domains)
            raise DgdeployError(f"There is no domain '{name}' to hold out. {hint}")
    test_domains = sort_naturally({sample.domain for sample in samples if sample.subset == "test"})
    if test_domains:
        recipe = with_held_out(recipe, test_domains)
        notes.append(
            f"Test images are held out, and only scored: {format_truncated_list(test_domains)}."
        )
    if any(sample.subset == "validation" for sample in samples):
        notes.append("The predefined validation images select the epoch.")

    shape = _compute_typical_shape(image_stats["shape"][is_readable].tolist(), recipe.data.region)
    if not any(override.partition("=")[0].strip() == "model.size" for override in overrides):
        size = propose_size(*shape, get_default_size(recipe.model.backbone))
        recipe = override_recipe(recipe, {"model.size": size[0] if size[0] == size[1] else size})
    size = recipe.model.shape
    reduction = round(max(shape[0] / size[0], shape[1] / size[1]), 1)

    if reduction >= _MIN_REDUCTION_TO_NOTE:
        notes.append(
            f"A detail under about {2 * reduction:.0f} pixels across will be lost. If the class "
            "shows only in such details, set data.region to the area that contains them, or "
            "raise model.size."
        )
    bit_depth = int(image_stats["bit_depth"].max())
    if bit_depth and not recipe.data.bit_depth:
        notes.append(
            f"Some images are stored with 16 bits, and use {bit_depth}. Set data.bit_depth to the "
            "camera's depth, or it is taken from the training images."
        )
    if issues.errors:
        notes.append("Some files or rows have errors. `dgdeploy check` names them.")
    filesystem.write_file(out, render_recipe_template(recipe, out.parent, domains).encode())
    classes = sort_naturally({sample.label for sample in samples if sample.label is not None})
    return InitResult(
        recipe=out,
        images=len(samples),
        classes=classes,
        domains=domains,
        shape=shape,
        size=size,
        reduction=reduction,
        notes=notes,
    )


def _compute_typical_shape(shapes: list[list[int]], region: Region | None) -> tuple[int, int]:
    """Return the height and width of `region` in the image with the median aspect ratio."""
    left, top, right, bottom = region or (0, 0, 1, 1)
    sorted_shapes = sorted(shapes, key=lambda shape: (shape[0] / shape[1], shape[0]))
    height, width = sorted_shapes[len(shapes) // 2]
    return max(1, round(height * (bottom - top))), max(1, round(width * (right - left)))


def propose_size(height: int, width: int, max_square_side: int) -> tuple[int, int]:
    """Return an input size with this aspect ratio and up to about `max_square_side`² pixels."""
    scale = min(1, max_square_side / math.sqrt(height * width))

    def round_side(side: int) -> int:
        step_count = round(side * scale / _SIZE_STEP)
        return _SIZE_STEP * min(max(step_count, 1), _MAX_SIZE_STEPS)

    return round_side(height), round_side(width)


def _infer_data_config(recipe: Recipe) -> tuple[Recipe, list[str]]:
    """Return `recipe` with its unambiguous data keys inferred, and notes describing them."""
    config = recipe.data
    root = Path(recipe.data.root)
    if root.is_dir():
        return override_recipe(recipe, {"data.layout": config.layout or _infer_layout(root)}), []
    manifest = open_manifests(config)[0]
    notes = []
    inferred_values: dict[str, object] = {
        f"data.{role}_column": heading for role, heading in manifest.columns.items()
    }
    if manifest.columns:
        roles = ", ".join(f"{role} from '{heading}'" for role, heading in manifest.columns.items())
        note = f"Columns: {roles}."
        if unused_columns := manifest.list_unused_columns():
            note += f" Not used: {format_truncated_list(unused_columns, 10)}."
        notes.append(note)
    if "domain" not in manifest.columns and not config.layout:
        notes.append(
            "All images count as one domain. To give each its own, set data.domain_column, or "
            "data.layout if a directory in its path names it."
        )
    if not config.images and (image_directory := _find_image_directory(manifest)) != root.parent:
        inferred_values["data.images"] = str(image_directory)
        notes.append(f"The listed paths start from {image_directory}.")
    return override_recipe(recipe, inferred_values), notes


def _infer_layout(root: Path) -> str:
    """Return the layout of `root`, or raise with the candidates if it is ambiguous."""
    examples: dict[int, str] = {}
    depths: Counter[int] = Counter()
    directories = set()
    for path in walk_directory(root):
        if get_suffix(path) in IMAGE_SUFFIXES:
            depth = path.count("/")
            depths[depth] += 1
            examples.setdefault(depth, escape_filename(path))
            directories.add(tuple(path.split("/")[:-1]))
    if not depths:
        raise DgdeployError(f"There are no images under {root}.")
    depth = depths.most_common(1)[0][0]
    if depth == 0:
        raise DgdeployError(
            f"The images in {root} are not in directories, so they have no class. Put each "
            "class in a directory, or run `dgdeploy init` on a CSV file of paths and labels."
        )
    if depth == 1:
        return "class"

    split_levels = [
        level
        for level in range(depth)
        if count_subsets(names[level] for names in directories if len(names) == depth) > 1
    ]
    if depth == 2 and split_levels:
        return "*/class" if split_levels[0] == 0 else "class"
    if depth == 3 and split_levels == [1]:
        return "domain/*/class"
    layouts = ("domain/class", "class/domain", "class/group", "*/class")
    if depth > 2 and split_levels == [0]:
        layouts = ("*/domain/class", "*/class/domain", "*/class/group", "*/*/class")
    elif depth > 2:
        layouts = ("domain/class/group", "class/domain/group", "domain/*/class", "*/domain/class")
    lines = [f"Specify with --layout what the directories in {examples[depth]} represent:"]
    lines += [_format_layout_example(layout, examples[depth]) for layout in layouts]
    lines.append(
        "A domain is a site, line or camera. A group is a clip, burst or part. * skips a level."
    )
    raise DgdeployError("\n".join(lines))


def _format_layout_example(layout: str, path: str) -> str:
    """Return a line that shows how `layout` reads the directories of `path`."""
    levels = zip(layout.split("/"), path.split("/")[:-1], strict=False)
    meanings = [f"{level} '{name}'" for level, name in levels if level != "*"]
    return f"  --layout {layout!r:<21} {', '.join(meanings)}"


def _find_image_directory(manifest: Manifest) -> Path:
    """Return the nearest directory that resolves most listed paths, else the manifest's."""
    manifest_directory = manifest.path.parent
    first_rows = islice(manifest.iter_rows(), _PROBED_ROW_COUNT)
    paths = [cells["path"] for _, cells in first_rows if cells["path"]]

    def contains_majority(directory: Path) -> bool:
        with suppress(OSError):
            file_finder = FileFinder(directory)
            match_count = sum(1 for path in paths if file_finder.find_file(path))
            return match_count > len(paths) / 2
        return False

    search_levels = (
        [manifest_directory],
        manifest_directory.glob("*/"),
        [manifest_directory.parent],
        manifest_directory.parent.glob("*/"),
    )
    for candidates in search_levels:
        matches = [path for path in candidates if path.is_dir() and contains_majority(path)]
        if matches:
            return matches[0] if len(matches) == 1 else manifest_directory
    return manifest_directory
