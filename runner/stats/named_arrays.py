"""Vectors and matrices with the names of their classes, for loggers and for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.system.terminal import printable

Axes = dict[str, list[str]]  # the names of an array's "rows" or "columns", or both. A vector is one row.
_MOST_SHOWN = 30  # rows and columns


class NamedRows(list[list[float]]):
    """What a logger's `matrix` gets for a metric by class. It is a list of rows like any other."""

    def __init__(self, rows: Sequence[list[float]], axes: Axes) -> None:
        super().__init__(rows)
        self.row_names, self.column_names = axes.get("rows"), axes.get("columns")


def headed(rows: Sequence[Sequence[object]], like: object) -> list[list[object]]:
    """`rows` under a header and after a first column, with the names that `like` has. Without names, as they are."""
    if not isinstance(like, NamedRows):
        return list(map(list, rows))
    header: list[object] = list(like.column_names or map(str, range(len(rows[0]))))
    if not like.row_names:
        return [header, *map(list, rows)]
    return [["", *header], *([name, *row] for name, row in zip(like.row_names, rows, strict=True))]


def arrays_text(arrays: Mapping[str, Any], classes: Mapping[str, Axes]) -> str:
    """A table for each array, from `Evaluation.arrays` and `Evaluation.array_classes`. A large one gets one line."""
    return "\n\n".join(_table(name, array, classes.get(name, {})) for name, array in arrays.items() if array)


def _table(name: str, array: list[Any], axes: Axes) -> str:
    is_vector = not isinstance(array[0], list)
    rows = [array] if is_vector else list(map(_flat, array))
    if max(len(rows), len(rows[0])) > _MOST_SHOWN or not rows[0]:
        size = f"{len(array)}" if is_vector else f"{len(rows)} x {len(rows[0])}"
        return f"{printable(name)}: {size} values, which are in evaluations.jsonl"
    texts = [["nan" if x is None else f"{x:.0f}" if x % 1 == 0 else f"{x:.4g}" for x in row] for row in rows]
    table = headed(texts, NamedRows(rows, axes) if axes else None)
    cells = [[printable(" ".join(str(cell).split())) for cell in row] for row in table]
    cells = list(map(list, zip(*cells, strict=True))) if is_vector and axes else cells
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    has_names = "rows" in axes or (is_vector and bool(axes))
    lines = [
        "  ".join(cell.ljust(widths[0]) if has_names and not n else cell.rjust(widths[n]) for n, cell in enumerate(row))
        for row in cells
    ]
    return "\n  ".join([printable(name), *lines])


def _flat(entry: Any) -> list[Any]:
    return [leaf for inner in entry for leaf in _flat(inner)] if isinstance(entry, list) else [entry]
