"""Reading, overriding and writing TOML recipes."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from dgdeploy.array_types import PathLike
from dgdeploy.config.migrations import (
    FORMER_DEFAULTS,
    VALUES_OF_MISSING_KEYS,
    migrate_recipe,
    rename_keys,
)
from dgdeploy.config.schema import BUILTIN_DATASET_NAMES, ModelConfig, Recipe
from dgdeploy.config.validation import get_accepted_types, validate_recipe
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import quote_argument

# The recipes are inside the package in a wheel, and next to it in a checkout.
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
BUILTIN_RECIPE_DIRECTORY = (
    _PACKAGE_DIRECTORY / "recipes"
    if (_PACKAGE_DIRECTORY / "recipes").is_dir()
    else _PACKAGE_DIRECTORY.parent / "recipes"
)

_PATH_KEY_NAMES = ("root", "images", "run")

_INIT_HINT = "If it lists or contains images, create a recipe with `dgdeploy init {}`."
_BACKSLASH_HINT = "Write a value with backslashes in 'single quotes', or use forward slashes."


def load_recipe(source: PathLike | Recipe, overrides: Iterable[str] = ()) -> Recipe:
    """Read and validate a recipe.

    Args:
        source: A TOML file, or a `Recipe`. Paths in a file are relative to the file.
        overrides: Strings of the form `table.key=value`, with paths relative to the working
            directory.

    Raises:
        DgdeployError: The file is missing or malformed, or a key or value is invalid.
    """
    if isinstance(source, Recipe):
        source_name = "the recipe"
        tables = convert_to_tables(source)
        if source.model == ModelConfig():  # the size follows a backbone in `overrides`
            del tables["model"]["size"]
    else:
        source_name = str(source)
        tables = _read_tables(_find_recipe_file(Path(source)))
        migrate_recipe(tables)
        _check_escapes(tables, source_name)
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator or "." not in key:
            raise DgdeployError(f"--set takes table.key=value, not '{override}'.")
        _set_value(tables, key.strip(), _parse_override_value(key.strip(), text.strip()))
    _resolve_paths(tables, Path.cwd())
    return validate_recipe(tables, source_name)


def list_default_keys(source: PathLike | Recipe, overrides: Iterable[str] = ()) -> set[str]:
    """Return the keys of `FORMER_DEFAULTS` that neither `source` nor `overrides` sets."""
    if isinstance(source, Recipe):
        explicit_keys = set(diff_recipes(Recipe(source.data), source))
    else:
        tables = _read_tables(_find_recipe_file(Path(source)))
        rename_keys(tables)
        explicit_keys = set(_flatten_tables(tables))
    explicit_keys |= {override.partition("=")[0].strip() for override in overrides}
    return {key for key, _ in FORMER_DEFAULTS} - explicit_keys


def with_held_out(recipe: Recipe, domains: Iterable[str]) -> Recipe:
    """Return `recipe` with `domains`, such as those of test images, added to `data.held_out`."""
    held_out = dict.fromkeys([*recipe.data.held_out, *domains])
    return override_recipe(recipe, {"data.held_out": list(held_out)})


def load_stored_recipe(path: Path) -> Recipe:
    """Read a run's recipe, with the values that applied when the run started."""
    tables = _read_tables(path)
    rename_keys(tables)
    stored_values = _flatten_tables(tables)
    migrate_recipe(tables)
    missing_values = {
        key: value for key, value in VALUES_OF_MISSING_KEYS.items() if key not in stored_values
    }
    return override_recipe(validate_recipe(tables, str(path)), missing_values)


def override_recipe(recipe: Recipe, changes: Mapping[str, object]) -> Recipe:
    """Return a validated copy of `recipe` with `changes`, keyed by `table.key`."""
    tables = convert_to_tables(recipe)
    for key, value in changes.items():
        _set_value(tables, key, value)
    return validate_recipe(tables, "the recipe")


def diff_recipes(old: Recipe, new: Recipe) -> dict[str, object]:
    """Return the keys whose values differ, with their values in `old`."""
    old_values = _flatten_tables(convert_to_tables(old))
    new_values = _flatten_tables(convert_to_tables(new))
    keys = sorted(
        key for key in old_values | new_values if old_values.get(key) != new_values.get(key)
    )
    return {key: old_values.get(key) for key in keys}


def to_toml(recipe: Recipe) -> bytes:
    """Encode `recipe` as TOML, including its defaults."""
    return msgspec.toml.encode(convert_to_tables(recipe))


def _find_recipe_file(path: Path) -> Path:
    if path.is_file():
        return path
    if path.is_dir():
        hint = _INIT_HINT.format(quote_argument(path))
        raise DgdeployError(f"{path} is a directory, not a TOML recipe. {hint}")
    builtin_names = sorted(
        builtin_path.name for builtin_path in BUILTIN_RECIPE_DIRECTORY.glob("*.toml")
    )
    if path.parent in (Path(), Path("recipes")) and path.name in builtin_names:
        return BUILTIN_RECIPE_DIRECTORY / path.name
    raise DgdeployError(
        f"There is no recipe file at {path}. Built-in recipes: {', '.join(builtin_names)}."
    )


def _read_tables(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        tables: dict[str, Any] = msgspec.toml.decode(text)
    except (UnicodeDecodeError, msgspec.DecodeError) as error:
        if path.suffix.lower() != ".toml":
            hint = _INIT_HINT.format(quote_argument(path))
            raise DgdeployError(f"{path} is not a TOML recipe: {error}. {hint}") from error
        if isinstance(error, UnicodeDecodeError):
            raise DgdeployError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        hint = f" {_BACKSLASH_HINT}" if re.search(r"(?m)^[^#'\n]*=[^#'\n]*\\", text) else ""
        raise DgdeployError(f"{path} is not TOML: {error}.{hint}") from error
    _resolve_paths(tables, path.parent)
    return tables


def _check_escapes(tables: dict[str, Any], source: str) -> None:
    """Reject a path or pattern in which TOML has read a backslash as the start of an escape."""
    for key, table, name in _iter_string_entries(tables, (*_PATH_KEY_NAMES, "group_pattern")):
        match = re.search(r"[\x00-\x1f]", table[name])
        if match and not Path(table[name]).exists():
            raise DgdeployError(
                f"In {source}: {key} contains the control character {match[0]!r}, because a "
                f"backslash in double quotes starts an escape. {_BACKSLASH_HINT}"
            )


def _resolve_paths(tables: dict[str, Any], base_directory: Path) -> None:
    """Make the paths in `tables` absolute, in place. A built-in dataset name is unchanged."""
    for _, table, name in iter_path_entries(tables):
        value = table[name]
        path = base_directory / Path(value).expanduser()
        if "\\" in value and not path.exists():  # a recipe written on Windows
            path = base_directory / value.replace("\\", "/")
        if name != "root" or value not in BUILTIN_DATASET_NAMES or path.exists():
            table[name] = str(path.resolve())


def iter_path_entries(tables: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield each path in `tables` as its full key, its table, and its name in that table."""
    return _iter_string_entries(tables, _PATH_KEY_NAMES)


def _iter_string_entries(
    tables: dict[str, Any], names: tuple[str, ...]
) -> Iterator[tuple[str, dict[str, Any], str]]:
    for table_name, table in _iter_tables(tables):
        for name in names:
            if isinstance(table.get(name), str):
                yield f"{table_name}.{name}", table, name


def _iter_tables(tables: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each top-level table and each `[data.roots.NAME]`, with its full name."""
    for table_name, table in tables.items():
        if isinstance(table, dict):
            yield table_name, table
            if table_name == "data" and isinstance(table.get("roots"), dict):
                for root_name, root_table in table["roots"].items():
                    if isinstance(root_table, dict):
                        yield f"data.roots.{root_name}", root_table


def _set_value(tables: dict[str, Any], key: str, value: object) -> None:
    *table_names, name = _split_key(key)
    table = tables
    for table_name in table_names:
        table = table.setdefault(table_name, {})
        if not isinstance(table, dict):
            raise DgdeployError(f"'{table_name}' is not a table, so {key} cannot be set.")
    table[name] = value


def _split_key(key: str) -> list[str]:
    """Split `key` into its tables and its name. The name may contain dots, as a class's can."""
    table_count = 3 if key.startswith("data.roots.") else 1
    *table_names, name = key.split(".", table_count)
    if name.startswith("class_map."):
        return [*table_names, "class_map", name.removeprefix("class_map.").strip('"')]
    return [*table_names, name]


def _parse_override_value(key: str, text: str) -> object:
    """Parse an override's value, accepting strings whose quotes the shell has removed."""
    accepted_types = get_accepted_types(key)
    is_text = any(isinstance(type_info, inspect.StrType) for type_info in accepted_types)
    is_list = any(isinstance(type_info, inspect.VarTupleType) for type_info in accepted_types)
    if is_list and not re.search("[\"']", text):
        return [name.strip() for name in text.strip("[]").split(",") if name.strip()]
    if is_text and not text.startswith(('"', "'")):
        return text
    try:
        return msgspec.toml.decode(f"value = {text}")["value"]
    except msgspec.DecodeError:
        return text


def convert_to_tables(recipe: Recipe) -> dict[str, Any]:
    """Convert `recipe` to TOML tables, omitting None because TOML has no null."""
    tables: dict[str, Any] = {"format": recipe.format}
    for name, table in msgspec.to_builtins(recipe).items():
        if isinstance(table, dict):
            tables[name] = {key: value for key, value in table.items() if value is not None}
    return tables


def _flatten_tables(tables: dict[str, Any]) -> dict[str, object]:
    """Return the values of all tables, keyed by `table.key`."""
    values = {}
    for table_name, table in _iter_tables(tables):
        for name, value in table.items():
            values[f"{table_name}.{name}"] = value
    values.pop("data.roots", None)
    return values
