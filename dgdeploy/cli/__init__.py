"""The `dgdeploy` command. Its modules only parse and print; the work is in `dgdeploy.workflows`."""

import errno
import io
import logging
import os
import sys
import tempfile
from typing import Annotated, TextIO

import typer
from typer.core import TyperGroup, TyperOption

from dgdeploy import __version__
from dgdeploy.cli import (
    adapt,
    calibrate,
    data,
    device,
    evaluate,
    export,
    optimize,
    predict,
    select,
    train,
)
from dgdeploy.errors import DgdeployError
from dgdeploy.utils.progress import console_output

logger = logging.getLogger(__name__)

_HELP_OPTION_NAMES = ["-h", "--help"]
_BAD_INPUT_EXIT_CODE = 2
_SIGPIPE_EXIT_CODE = 141  # what a shell reports for a process that SIGPIPE ended

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": _HELP_OPTION_NAMES},
)
_COMMAND_MODULES = (
    train,
    evaluate,
    select,
    adapt,
    calibrate,
    export,
    optimize,
    data,
    predict,
    device,
)
for command_module in _COMMAND_MODULES:
    app.add_typer(command_module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"dgdeploy {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train image classifiers for unseen domains, export them and verify the exports.

    Start with `dgdeploy demo`. Exit codes: 0 success, 1 a check failed, 2 bad input.
    """


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Invalid input produces one error message and exit code 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows and in a C locale, a redirected stream would not be UTF-8.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        with console_output():
            _run_command(arguments)
    except BrokenPipeError:
        _discard_output(sys.stdout, sys.stderr)
        sys.exit(_SIGPIPE_EXIT_CODE)
    except (DgdeployError, OSError) as error:
        with console_output():
            logger.error(f"Error: {_describe_error(error)}")
        sys.exit(_BAD_INPUT_EXIT_CODE)


def _hide_flag_types(group: TyperGroup) -> None:
    """Remove the `<bool>` that Typer's help prints after flags, which take no value."""
    for command in (group, *group.commands.values()):
        context = typer.Context(command, help_option_names=_HELP_OPTION_NAMES)
        for parameter in command.get_params(context):
            if isinstance(parameter, TyperOption) and parameter.is_bool_flag:
                parameter.metavar = ""


def _run_command(arguments: list[str] | None) -> None:
    group = typer.main.get_group(app)
    _hide_flag_types(group)
    try:
        group(arguments, prog_name="dgdeploy")
    except SystemExit as exit_request:
        # Typer and Rich turn a closed pipe into exit code 1, which here means a failed check.
        if isinstance(exit_request.__context__, BrokenPipeError):
            raise exit_request.__context__ from None
        raise
    finally:
        _flush_stdout()


def _flush_stdout() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        _discard_output(sys.stdout)
        raise


def _discard_output(*streams: TextIO) -> None:
    """Keep the interpreter's last flush from failing again and changing the exit code."""
    for stream in streams:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{os.fsdecode(error.filename)}: {error.strerror}."
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        # Errors from writing dgdeploy's own files have a filename.
        return f"Cannot write to standard output or to {tempfile.gettempdir()}: {error.strerror}."
    return str(error)
