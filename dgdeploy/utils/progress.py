"""Progress bars and the console log handler. Both write to standard error.

The library only logs. `console_output` enables the handler and the bars, and the CLI enters it.
"""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from dgdeploy.formatting import escape_control_characters

T = TypeVar("T")

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 30
_PREFIX_AND_STYLE = {logging.WARNING: ("Warning: ", "yellow"), logging.ERROR: ("", "red")}
_package_logger = logging.getLogger("dgdeploy")
# Markup is off, so that a class or a file named "[red]" stays text.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False)


class _ConsoleHandler(logging.Handler):
    """Prints log records above any active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = _PREFIX_AND_STYLE.get(record.levelno, ("", None))
        message = escape_control_characters(record.getMessage(), keep="\n")
        _console.print(prefix + message, style=style, soft_wrap=True)


_console_handler = _ConsoleHandler()


@contextmanager
def console_output() -> Iterator[None]:
    """Print log messages and progress bars within the block.

    Under `torchrun`, ranks other than 0 print only errors.
    """
    previous_level, previous_propagate = _package_logger.level, _package_logger.propagate
    is_main_process = os.environ.get("RANK", "0") == "0"
    _package_logger.setLevel(logging.INFO if is_main_process else logging.ERROR)
    _package_logger.propagate = False  # a library may have configured the root logger
    _package_logger.addHandler(_console_handler)
    try:
        yield
    finally:
        _package_logger.removeHandler(_console_handler)
        _package_logger.setLevel(previous_level)
        _package_logger.propagate = previous_propagate


@contextmanager
def progress_bar(title: str, total: int, completed: int = 0) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, and yield the function that advances it by a number of steps.

    Outside `console_output` or without a terminal, the progress is logged every 30 seconds.

    Args:
        title: The text before the bar.
        total: The number of steps.
        completed: The number of steps that are already complete.
    """
    is_visible = (
        _console.is_terminal
        and _console_handler in _package_logger.handlers
        and logger.isEnabledFor(logging.INFO)
    )
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.percentage:3.0f}%"),
        TimeRemainingColumn(),
        console=_console,
        transient=True,
        refresh_per_second=4,
        disable=not is_visible,
        redirect_stdout=False,
    )
    task = progress.add_task(escape_control_characters(title), total=total, completed=completed)
    last_log_time = time.monotonic()

    def advance_progress(step_count: int) -> None:
        nonlocal last_log_time
        progress.advance(task, step_count)
        if not is_visible and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            logger.info(f"{title}: {progress.tasks[0].percentage:.0f}%")

    progress.start()
    try:
        yield advance_progress
    finally:
        if is_visible:
            progress.stop()


def track_progress(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    """Yield `items` under a progress bar."""
    with progress_bar(title, total) as advance:
        for item in items:
            yield item
            advance(1)
