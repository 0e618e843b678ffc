"""Validation of a recipe's parsed TOML tables against the schema."""

import difflib
import re
from typing import Any

import msgspec
from msgspec import inspect
from msgspec.structs import replace

from dgdeploy.config.migrations import RENAMED_KEYS
from dgdeploy.config.schema import RECIPE_FORMAT_VERSION, Recipe, RootConfig
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_suggestion, normalize_name
from dgdeploy.runtime.format_version import check_format_version

# Abbreviations and other libraries' names, which string similarity cannot match.
_KEY_BY_ALIAS = {
    "lr": "train.learning_rate",
    "wd": "train.weight_decay",
    "bs": "train.batch_size",
    "batch": "train.batch_size",
    "max_epochs": "train.epochs",
    "num_epochs": "train.epochs",
    "amp": "train.precision",
    "smoothing": "train.label_smoothing",
    "rsc": "train.rsc_probability",
    "swa": "train.swa_start_fraction",
    "arch": "model.backbone",
    "imgsz": "model.size",
    "img_size": "model.size",
    "image_size": "model.size",
    "input_size": "model.size",
    "val": "data.validation",
    "val_split": "data.validation",
    "roi": "data.region",
    "label_map": "data.class_map",
    "classes": "data.class_map",
    "extra_roots": "data.roots",
    "hflip": "augment.flip",
}
_MIN_KEY_SIMILARITY = 0.75
_ROOTS_HINT = 'Write each further root as a table [data.roots.NAME] with root = "PATH".'
_HINT_BY_ROOT_KEY = {
    "held_out": "Add the root's name to data.held_out.",
    "domain": "The table's name is the domain's name.",
    "path": "Did you mean 'root'?",
}


def _list_union_members(type_info: inspect.Type) -> tuple[inspect.Type, ...]:
    return type_info.types if isinstance(type_info, inspect.UnionType) else (type_info,)


def _list_struct_fields(type_info: inspect.Type) -> list[inspect.Field]:
    fields: list[inspect.Field] = []
    for member in _list_union_members(type_info):
        if isinstance(member, inspect.StructType):
            fields.extend(member.fields)
    return fields


TYPES_BY_KEY = {
    f"{table.name}.{field.name}": _list_union_members(field.type)
    for table in _list_struct_fields(inspect.type_info(Recipe))
    for field in _list_struct_fields(table.type)
}
"""The types that each `table.key` accepts."""


def get_accepted_types(key: str) -> tuple[inspect.Type, ...]:
    """Return the types that `key` accepts, including a key of a further root or a class map."""
    key = re.sub(r"^data\.roots\.[^.]+\.", "data.", key)
    if key.startswith("data.class_map."):
        return (inspect.StrType(),)
    return TYPES_BY_KEY.get(key, ())


def validate_recipe(tables: dict[str, Any], source: str) -> Recipe:
    """Convert parsed TOML to a `Recipe`.

    Args:
        tables: The parsed TOML, in the current format.
        source: The recipe's path or description, for error messages.

    Raises:
        DgdeployError: The format is too new, or a table, key or value is invalid.
    """
    format_version = tables.get("format")
    if isinstance(format_version, int):
        check_format_version(format_version, RECIPE_FORMAT_VERSION, source)
    _check_key_names(tables, source)
    if isinstance(data_table := tables.get("data"), dict):
        _check_roots(data_table, source)
    try:
        recipe = msgspec.convert(tables, Recipe)
    except msgspec.ValidationError as error:
        raise DgdeployError(f"In {source}: {_describe_error(error, tables)}") from error
    held_out = tuple(map(normalize_name, recipe.data.held_out))
    return replace(recipe, data=replace(recipe.data, held_out=held_out))


def _describe_error(error: msgspec.ValidationError, tables: dict[str, Any]) -> str:
    message, _, location = str(error).partition(" - at `$.")
    key = location.rstrip("`")
    if "missing required field `run`" in message:
        return f"set {key}.run to a run directory."
    if "missing required field" in message:
        return "set data.root to an image directory, a manifest or a dataset name."
    if key.endswith("class_map[...]"):
        return (
            f'each value in {key.removesuffix("[...]")} must be a class name in quotes, or "" to '
            "drop the class. Put quotes around a key that contains a dot."
        )
    for type_info in TYPES_BY_KEY.get(key, ()):
        if isinstance(type_info, inspect.LiteralType):
            table_name, name = key.split(".")
            value = tables[table_name][name]
            hint = format_suggestion(str(value), map(str, type_info.values))
            return f"{key} = {value!r} is unknown. {hint}"
    message = message.replace(" | null", "").replace("`", "").replace("Expected", "expected")
    return f"{key}: {message}."


def _check_key_names(tables: dict[str, Any], source: str) -> None:
    for table_name, table in tables.items():
        if table_name not in Recipe.__struct_fields__:
            if isinstance(table, dict):
                hint = format_suggestion(table_name, Recipe.__struct_fields__)
                raise DgdeployError(f"In {source}: there is no table [{table_name}]. {hint}")
            hint = _format_key_hint(table_name)
            raise DgdeployError(f"In {source}: '{table_name}' is outside any table. {hint}")
        if not isinstance(table, dict):
            continue
        for name in table:
            key = f"{table_name}.{name}"
            if key in RENAMED_KEYS:
                raise DgdeployError(
                    f"In {source}: '{key}' is now '{RENAMED_KEYS[key]}'. Rename it."
                )
            if key not in TYPES_BY_KEY:
                hint = _format_key_hint(name, table_name)
                raise DgdeployError(f"In {source}: there is no key '{key}'. {hint}")


def _check_roots(data_table: dict[str, Any], source: str) -> None:
    """Check the name and the keys of each `[data.roots.NAME]`."""
    roots = data_table.get("roots") or {}
    if isinstance(data_table.get("root"), list) or not isinstance(roots, dict):
        raise DgdeployError(f"In {source}: data.root is one path. {_ROOTS_HINT}")
    for root_name, table in roots.items():
        table_name = f"data.roots.{root_name}"
        if not root_name or "/" in root_name or root_name != normalize_name(root_name):
            raise DgdeployError(
                f"In {source}: '{root_name}' in data.roots is not a valid domain name. It must be "
                "non-empty Unicode NFC text, without '/' or outer spaces."
            )
        if not isinstance(table, dict):
            raise DgdeployError(f"In {source}: {table_name} is not a table. {_ROOTS_HINT}")
        for name in table:
            if name not in RootConfig.__struct_fields__:
                hint = _HINT_BY_ROOT_KEY.get(name) or format_suggestion(
                    name, RootConfig.__struct_fields__
                )
                raise DgdeployError(f"In {source}: there is no key '{table_name}.{name}'. {hint}")
        if "root" not in table:
            raise DgdeployError(
                f"In {source}: set {table_name}.root to an image directory or a manifest."
            )


def _format_key_hint(name: str, table_name: str = "") -> str:
    """Suggest the key that `name` probably means, or list the table's keys if none is close."""
    name = name.lower()
    table_keys = [key for key in TYPES_BY_KEY if key.startswith(table_name)]
    key_by_name = {key.partition(".")[2]: key for key in reversed(table_keys)}
    candidates = [key for key in TYPES_BY_KEY if key.endswith(f".{name}")]
    if name in _KEY_BY_ALIAS:
        candidates.append(_KEY_BY_ALIAS[name])
    for close_name in difflib.get_close_matches(name, key_by_name, cutoff=_MIN_KEY_SIMILARITY):
        candidates.append(key_by_name[close_name])
    if candidates:
        return f"Did you mean '{candidates[0]}'?"
    if table_name:
        return f"The keys of [{table_name}] are: {', '.join(sorted(key_by_name))}."
    return "Put it under a table header such as [train]."
