"""Text helpers for messages, terminals and spreadsheets."""

import difflib
import re
import shlex
import sys
import unicodedata
from collections.abc import Iterable

_MIN_SUGGESTION_SIMILARITY = 0.6  # difflib's ratio, from 0 to 1
_MAX_LISTED_CHOICES = 20


def format_install_command(extra: str) -> str:
    """Return the pip command that installs dgdeploy with `extra`."""
    return f'pip install "dgdeploy[{extra}]"'


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known_names`, or lists them if none is close.

    Args:
        name: The unknown name that the user gave.
        known_names: The valid names.
    """
    known_names = list(known_names)
    closest_name = _find_closest_name(name, known_names)
    if closest_name is not None:
        return f"Did you mean '{closest_name}'?"
    return f"Choose from: {format_truncated_list(known_names, _MAX_LISTED_CHOICES)}."


def _find_closest_name(name: str, known_names: list[str]) -> str | None:
    """Return the known name that `name` misspells or abbreviates, ignoring case."""
    # A prefix that all names have, such as "train.", would make unrelated names similar.
    prefix = name[: name.rfind(".") + 1]
    if not all(known_name.startswith(prefix) for known_name in known_names):
        prefix = ""
    query = name.removeprefix(prefix).lower()
    candidates = {known_name.removeprefix(prefix).lower(): known_name for known_name in known_names}
    matches = difflib.get_close_matches(query, candidates, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
    if matches:
        return candidates[matches[0]]
    for candidate, known_name in candidates.items():
        words = candidate.split("_")
        initials = "".join(word[:1] for word in words)
        if len(words) > 1 and (query == initials or query in words):
            return known_name
    return None


def format_truncated_list(names: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` of `names` with commas, and append the number of omitted names."""
    texts = [str(name) for name in names]
    joined_text = ", ".join(texts[:max_count])
    if len(texts) > max_count:
        return f"{joined_text} and {len(texts) - max_count:,} more"
    return joined_text


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, as in "1 class" and "2 classes"."""
    if count == 1:
        return f"1 {noun}"
    plural_suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{plural_suffix}"


def format_percent(fraction: float) -> str:
    """Return `fraction` as the percentage that an option takes, as in "95" and "99.9"."""
    return f"{100 * fraction:.10g}"


def escape_filename(name: str) -> str:
    """Return `name` with backslash escapes for the bytes that are not valid UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def quote_argument(argument: object) -> str:
    """Quote `argument` for a command that the user pastes into this platform's shell.

    cmd.exe does not know single quotes, and a Windows path cannot contain a double quote.
    """
    text = str(argument)
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{text}"'


def escape_csv_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text


_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def escape_control_characters(text: str, keep: str = "") -> str:
    """Escape the control characters in `text`, except those in `keep`, for a terminal."""

    def escape_match(match: re.Match[str]) -> str:
        return match[0] if match[0] in keep else match[0].encode("unicode_escape").decode()

    return _CONTROL_CHARACTERS.sub(escape_match, text)


def normalize_name(name: str) -> str:
    """Return `name` stripped and in Unicode NFC, because macOS stores accents decomposed."""
    return sys.intern(unicodedata.normalize("NFC", name).strip())


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error` without a final period, or its type if it has no text."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0].rstrip(".")
