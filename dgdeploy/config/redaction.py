"""Removal of the local directory structure from text that is shared, such as a report."""

from pathlib import PurePath, PurePosixPath

from dgdeploy.config.loader import convert_to_tables, iter_path_entries, to_toml
from dgdeploy.config.schema import Recipe
from dgdeploy.config.validation import validate_recipe


def format_recipe_without_paths(recipe: Recipe) -> str:
    """Return `recipe` as TOML, with each path reduced to its last component."""
    tables = convert_to_tables(recipe)
    for _, table, name in iter_path_entries(tables):
        table[name] = PurePath(table[name]).name
    return to_toml(validate_recipe(tables, "the recipe")).decode()


def redact_image_path(path: str) -> str:
    """Return an index's `path`, reduced to its last two components if it is outside the root."""
    if path.startswith(("../", "/")) or PurePath(path).is_absolute():
        return str(PurePosixPath(*path.split("/")[-2:]))
    return path
