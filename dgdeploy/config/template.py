"""The text of the commented recipe that `init` writes."""

import json
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from dgdeploy.config.loader import iter_path_entries
from dgdeploy.config.schema import (
    BUILTIN_DATASET_NAMES,
    RECIPE_FORMAT_VERSION,
    DataConfig,
    Recipe,
    get_default_size,
)
from dgdeploy.formatting import format_truncated_list

# Keys that are always written: (comment, example that is commented out if the key is unset).
_DOCUMENTED_KEYS: dict[str, tuple[str, object]] = {
    "data.root": ("Paths are relative to this file.", None),
    "data.layout": ("What each directory level represents.", "domain/class"),
    "data.held_out": ("Domains that are scored but never trained on.", None),
    "data.group_pattern": (
        "Files whose names give the same match, such as a burst, stay in the same subset.",
        "^(.+)_[0-9]+",
    ),
    "data.region": (
        "The region of interest: left, top, right and bottom, as fractions of the frame.",
        [0.25, 0.0, 0.75, 1.0],
    ),
    "data.bit_depth": ("The camera's bit depth, for images that are stored with 16 bits.", 12),
    "model.backbone": ("Any model from timm.", None),
    "model.size": ("One side, or [height, width]. Images are resized to it, never cropped.", None),
    "method.name": ("erm, stylize, decaug or stylize+decaug.", None),
    "augment.flip": ("Set to false if a mirror image can be of another class.", None),
    "train.epochs": ("By default it follows from the number of images.", 10),
    "train.seed": ("", None),
}


def render_recipe_template(recipe: Recipe, directory: Path, domains: list[str]) -> str:
    """Return the commonly changed and non-default keys as TOML, for a file in `directory`."""
    tables = msgspec.to_builtins(recipe)
    defaults = msgspec.to_builtins(Recipe(DataConfig("")))
    defaults["model"]["size"] = get_default_size(recipe.model.backbone)
    for key, data_table, name in iter_path_entries(tables):
        if key.startswith("data."):
            data_table[name] = _format_relative_path(data_table[name], directory)
    lines = ["# Omitted keys have their default values.", f"format = {RECIPE_FORMAT_VERSION}"]
    for table_name, table in tables.items():
        if not isinstance(table, dict):
            continue
        table_lines = _render_table(table_name, table, defaults[table_name] or {}, domains)
        if table_lines:
            lines += ["", f"[{table_name}]", *table_lines]
    return "\n".join(lines) + "\n"


def _render_table(
    table_name: str, table: dict[str, object], defaults: dict[str, object], domains: list[str]
) -> list[str]:
    lines = []
    for key, value in table.items():
        comment, example = _DOCUMENTED_KEYS.get(f"{table_name}.{key}", (None, None))
        if comment is None and value == defaults.get(key):
            continue
        if key == "held_out":
            domain_list = format_truncated_list(map(format_toml_value, domains), 8)
            comment = f"{comment} Available: {domain_list}."
        if comment:
            lines.append(f"# {comment}")
        if table_name == "model" and key == "size" and value == defaults[key]:
            lines.append(f"# {key} = {value}")  # unset, it follows the backbone
        elif value is None:
            lines.append(f"# {key} = {format_toml_value(example)}")
        else:
            lines.append(f"{key} = {format_toml_value(value)}")
    return lines


def _format_relative_path(path: str, directory: Path) -> str:
    with suppress(ValueError):  # on Windows, the paths may be on different drives
        if len(Path(os.path.commonpath([path, directory.resolve()])).parts) > 1:
            path = os.path.relpath(path, directory.resolve())
    return f"./{path}" if path in BUILTIN_DATASET_NAMES else Path(path).as_posix()


def format_toml_value(value: object) -> str:
    """Format `value` on one line. JSON strings, numbers and lists are valid TOML."""
    if isinstance(value, dict):
        entries = (
            f"{format_toml_value(key)} = {format_toml_value(entry)}" for key, entry in value.items()
        )
        return f"{{ {', '.join(entries)} }}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
