"""Renaming, merging and dropping of classes by a recipe's `class_map`."""

import difflib
from collections.abc import Iterable, Mapping
from itertools import islice

from dgdeploy.config.template import format_toml_value
from dgdeploy.data.index import Sample, sort_naturally
from dgdeploy.data.issues import IssueCollector
from dgdeploy.formatting import format_suggestion, normalize_name

_MAX_SUGGESTED_ENTRY_COUNT = 20
_PLACEHOLDER_CLASS = "CLASS"


def apply_class_map(
    samples: list[Sample], class_map: Mapping[str, str] | None, key: str, issues: IssueCollector
) -> list[Sample]:
    """Return `samples` with each label replaced once by its value in `class_map`.

    Args:
        samples: Labelled samples.
        class_map: The new name of each class. An empty name drops the class's samples.
        key: The recipe key of `class_map`, for error messages.
        issues: Receives an error for each key that matches no class.
    """
    if not class_map or not samples:
        return samples
    new_names = {normalize_name(old): normalize_name(new) for old, new in class_map.items()}
    classes = {sample.label for sample in samples if sample.label is not None}
    for name in new_names:
        if name not in classes:
            hint = format_suggestion(name, sort_naturally(classes))
            issues.add_error(f"{key} has the key '{name}', which matches no class. {hint}")
    mapped_samples = []
    for sample in samples:
        if sample.label not in new_names:
            mapped_samples.append(sample)
        elif new_name := new_names[sample.label]:
            mapped_samples.append(sample._replace(label=new_name))
    if not mapped_samples:
        issues.add_error(f'{key} drops every class. Map at least one to a name other than "".')
    return mapped_samples


def format_class_map_hint(
    unknown_classes: Iterable[str], known_classes: Iterable[str], root: str | None = None
) -> str:
    """Return the last sentence of an error, followed by the TOML of a class map to complete.

    Args:
        unknown_classes: The keys of the map.
        known_classes: The valid values. The most similar one, if any, is proposed for each key.
        root: If given, the TOML is a whole recipe with this `data.root`.
    """
    known_by_folded_name = {name.casefold(): name for name in known_classes}
    if root is None:
        instruction = "Map them in the recipe"
        lines = []
    else:
        instruction = "To map them, pass a recipe such as this site.toml as --data"
        lines = ["[data]", f"root = {format_toml_value(root)}"]
    lines.append("[data.class_map]")
    for name in islice(unknown_classes, _MAX_SUGGESTED_ENTRY_COUNT):
        matches = difflib.get_close_matches(name.casefold(), known_by_folded_name, n=1)
        new_name = known_by_folded_name[matches[0]] if matches else _PLACEHOLDER_CLASS
        lines.append(f"{format_toml_value(name)} = {format_toml_value(new_name)}")
    return "\n  ".join([f'{instruction}, and check each value ("" drops a class):', *lines])
