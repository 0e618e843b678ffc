"""Matching of labels that a person typed in a spreadsheet to a model's class names."""

import re
from collections.abc import Iterable
from decimal import Decimal

from dgdeploy.data.readers.file_finder import casefold_name
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_truncated_list, normalize_name

NEW_CLASS_PREFIX = "new:"
_NUMBER = re.compile(r"[+-]?[0-9]+(?:[.,][0-9]+)?(?:e[+-]?[0-9]{1,3})?")
_MIN_LENGTH_FOR_ONE_EDIT = 4
_MIN_LENGTH_FOR_TWO_EDITS = 8


class LabelMatcher:
    """Maps each label to a known class, or adds it to `classes` as a new one."""

    def __init__(self, classes: Iterable[str]) -> None:
        self.classes = list(classes)

    def match_label(self, label: str) -> str:
        """Return the class that `label` names.

        Raises:
            DgdeployError: `label` matches several classes, is a placeholder such as "?", or is a
                likely typo of a class and does not start with `NEW_CLASS_PREFIX`.
        """
        label = normalize_name(label)
        if label in self.classes:
            return label
        is_declared_new = label.lower().startswith(NEW_CLASS_PREFIX)
        if is_declared_new:
            label = label[len(NEW_CLASS_PREFIX) :].strip()
        key = _compute_key(label)
        matches = [name for name in self.classes if _compute_key(name) == key]
        if len(matches) > 1:
            raise DgdeployError(
                f"'{label}' could be any of the classes {format_truncated_list(matches)}. "
                "Format the cell as text, and write the exact name."
            )
        if matches:
            return matches[0]
        if not any(character.isalnum() for character in label):
            raise DgdeployError(f"'{label}' is not a class name. Leave the cell empty to skip it.")
        similar_names = [name for name in self.classes if _is_likely_typo(label, name)]
        if similar_names and not is_declared_new:
            raise DgdeployError(
                f"'{label}' is not a class. Did you mean '{similar_names[0]}'? "
                f"For a new class, write '{NEW_CLASS_PREFIX}{label}'."
            )
        self.classes.append(label)
        return label


def _compute_key(name: str) -> str | Decimal:
    """Return a value that ignores case, spaces, underscores and a spreadsheet's number format."""
    text = casefold_name(name)
    if _NUMBER.fullmatch(text):
        return Decimal(text.replace(",", "."))
    # A separator between digits is significant: 1_12 is not 11_2.
    return re.sub(r"(?<![0-9]) | (?![0-9])", "", " ".join(_split_words(name)))


def _split_words(name: str) -> list[str]:
    return casefold_name(name).replace("_", " ").split()


def _is_likely_typo(label: str, class_name: str) -> bool:
    """Whether the names are one or two edits apart, and are not members of one series."""
    first, second = (" ".join(_split_words(name)) for name in (label, class_name))
    if re.findall(r"[0-9]+", first) != re.findall(r"[0-9]+", second):  # class3, class4
        return False
    if re.sub(r"\b\w\b", "*", first) == re.sub(r"\b\w\b", "*", second):  # grade a, grade b
        return False
    shorter, longer = sorted((first, second), key=len)
    if longer[2:] == shorter:  # healthy, unhealthy
        return False
    if len(longer) >= _MIN_LENGTH_FOR_TWO_EDITS:
        max_distance = 2
    elif len(longer) >= _MIN_LENGTH_FOR_ONE_EDIT or sorted(first) == sorted(second):
        max_distance = 1
    else:
        return False
    if len(longer) - len(shorter) > max_distance:
        return False
    return _compute_edit_distance(first, second) <= max_distance


def _compute_edit_distance(first: str, second: str) -> int:
    """Count the insertions, deletions, substitutions and adjacent transpositions between texts."""
    rows = [list(range(len(second) + 1))]
    for i, first_character in enumerate(first, 1):
        row = [i]
        for j, second_character in enumerate(second, 1):
            substitution = rows[i - 1][j - 1] + (first_character != second_character)
            distance = min(rows[i - 1][j] + 1, row[j - 1] + 1, substitution)
            if i > 1 and j > 1 and first[i - 2 : i] == second[j - 2 : j][::-1]:
                distance = min(distance, rows[i - 2][j - 2] + 1)
            row.append(distance)
        rows.append(row)
    return rows[-1][-1]
