"""Collection of a dataset's errors and warnings into one report."""

import logging
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import escape_filename

logger = logging.getLogger(__name__)

_MAX_ERROR_CASES = 10
_MAX_WARNING_CASES = 3


class DataIssue(msgspec.Struct, frozen=True):
    """One type of issue, with every affected file, row or name."""

    message: str
    """The cause and the fix."""
    cases: list[str]

    def format_message(self, max_cases: int) -> str:
        """Return the message followed by up to `max_cases` cases, one per line."""
        lines = self.cases[:max_cases]
        if omitted_count := len(self.cases) - len(lines):
            lines.append(f"and {omitted_count:,} more")
        return "\n  ".join([self.message, *lines])


class IssueCollector:
    """Collects errors, which prevent training, and warnings, which do not."""

    def __init__(self) -> None:
        self._errors: dict[str, list[str]] = defaultdict(list)
        self._warnings: dict[str, list[str]] = defaultdict(list)

    def add_error(self, message: str, cases: Iterable[str] | None = None) -> None:
        """Record an error, unless `cases` is given and empty."""
        _add_issue(self._errors, message, cases)

    def add_warning(self, message: str, cases: Iterable[str] | None = None) -> None:
        """Record a warning, unless `cases` is given and empty."""
        _add_issue(self._warnings, message, cases)

    def add_issues(self, other: "IssueCollector", prefix: str) -> None:
        """Record the issues of `other`, with `prefix` before each message."""
        for error in other.errors:
            self._errors[prefix + error.message] += error.cases
        for warning in other.warnings:
            self._warnings[prefix + warning.message] += warning.cases

    @property
    def errors(self) -> list[DataIssue]:
        """The errors, one per message, in insertion order."""
        return [DataIssue(message, cases) for message, cases in self._errors.items()]

    @property
    def warnings(self) -> list[DataIssue]:
        """The warnings, one per message, in insertion order."""
        return [DataIssue(message, cases) for message, cases in self._warnings.items()]

    def raise_if_errors(self) -> None:
        """Raise one `DgdeployError` with all errors. If there are none, log the warnings."""
        if errors := self.errors:
            lines = [error.format_message(_MAX_ERROR_CASES) for error in errors]
            if any(len(error.cases) > _MAX_ERROR_CASES for error in errors):
                lines.append("`dgdeploy check RECIPE --json` lists them all.")
            raise DgdeployError("\n".join(lines))
        for warning in self.warnings:
            logger.warning(warning.format_message(_MAX_WARNING_CASES))


def _add_issue(
    cases_by_message: dict[str, list[str]], message: str, cases: Iterable[str] | None
) -> None:
    escaped_cases = [escape_filename(case) for case in (() if cases is None else cases)]
    if escaped_cases or cases is None:
        cases_by_message[message] += escaped_cases
