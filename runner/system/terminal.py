"""Showing users' text in a terminal as text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def console(stderr: bool = False) -> Console:
    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = 1000  # A pipe has no width to wrap at.
    return result


def shown(value: Any) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        result.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        result.add_row(*(Text(printable(shown(cell))) for cell in row))
    return result


def filled_columns(
    columns: Sequence[str], rows: Sequence[Sequence[object]], only: Sequence[str] | None = None
) -> tuple[list[str], list[list[object]]]:
    """Without the columns that are empty in every row, or without those of them that `only` names."""
    kept = [n for n, name in enumerate(columns) if name not in (only or columns) or any(shown(row[n]) for row in rows)]
    return [columns[n] for n in kept], [[row[n] for n in kept] for row in rows]


def plain_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Aligned lines. Unlike `table`, this stays quick for thousands of rows."""
    cells = [[printable(shown(cell)).replace("\n", "\\n") for cell in row] for row in (columns, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
