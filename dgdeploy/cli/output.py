"""Standard output: lines, tables and JSON."""

import os
from collections.abc import Iterable, Sequence

import msgspec
from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from dgdeploy.data.corruptions import CORRUPTED_DOMAIN
from dgdeploy.formatting import escape_control_characters

Cell = str | Text

_console = Console(markup=False, highlight=False, emoji=False)
_REDIRECTED_WIDTH = 10_000  # tables are not wrapped in a pipe or a file
_VERDICT_STYLES = {"pass": "green", "unproven": "yellow", "fail": "bold red"}


def print_line(*parts: Cell) -> None:
    """Print one line, unwrapped."""
    _console.print(Text.assemble(*(_to_text(part, keep="\n") for part in parts)), soft_wrap=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Print a table. A heading that starts with `>` is aligned right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        justify: JustifyMethod = "right" if column.startswith(">") else "left"
        heading = _to_text(column.removeprefix(">"), keep="\n")
        table.add_column(heading, justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*map(_to_text, row))
    console = _console if _console.is_terminal else Console(width=_REDIRECTED_WIDTH)
    console.print(table)


def print_json(value: object) -> None:
    """Print a result as one JSON document."""
    print(msgspec.json.format(msgspec.json.encode(value, enc_hook=os.fspath)).decode())


def format_verdict(verdict: str) -> Text:
    """Return `verdict` as colored text."""
    return Text(verdict, _VERDICT_STYLES[verdict])


def format_domain(name: str, held_out: bool) -> str:
    """Return a domain's name, with a suffix if it is held out."""
    if name == CORRUPTED_DOMAIN:  # that name is a stored JSON key
        return "(corrupted copies)"
    return f"{name} (held out)" if held_out else name


def _to_text(cell: Cell, keep: str = "") -> Text:
    """Return `cell` as text. In a string, escape the control characters not in `keep`."""
    return Text(escape_control_characters(cell, keep)) if isinstance(cell, str) else cell
