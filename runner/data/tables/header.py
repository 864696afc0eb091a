"""Finding a table's header among its first rows."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from runner.data.tables.cells import MISSING, marks
from runner.data.tables.names import folded, respelt
from runner.errors import ConfigError, suggestion

ROWS_SEARCHED = 100
Head = list[list[str]]


class MissingColumn(ConfigError):
    """For a caller that has other names to try."""


def best_row(head: Head, wanted: Sequence[str], header: bool | None) -> tuple[tuple[int, ...], int]:
    """The score and index of the row that has the `wanted` names. Rows above it are a title."""
    if header is False:
        usual = Counter(len(cells) for cells in head if any(cells)).most_common(1)
        return (0, usual[0][0] if usual else 0), next((i for i, cells in enumerate(head) if any(cells)), 0)
    exact, loose = {*wanted}, {*map(folded, wanted)}
    scores = [(len(loose & {*map(folded, row)}), len(exact & {*row}), sum(map(bool, row))) for row in head]
    scores = scores or [(0, 0, 0)]
    return max(scores), scores.index(max(scores))


def read_header(path: Path, head: Head, wanted: Sequence[str], header: bool | None) -> tuple[list[str], int]:
    """The columns' names, and how many rows lie above the data."""
    if not any(map(any, head)):
        raise ConfigError(f"{path} is empty.")
    index = best_row(head, wanted, header)[1]
    if header is False:
        names = [str(place + 1) for place in range(len(head[index]))]
        require_columns(path, names, wanted, " With data.header=false, columns are named by their position.")
        return names, index
    names = head[index]
    if header is None and _is_data(respelt(names, wanted), head[index + 1 :], wanted):
        raise ConfigError(
            f"{path} has no header row: row {index + 1} looks like data. Add one, or set data.header=false, which "
            f"names the columns 1 to {len(names)}. If that row does hold the names, set data.header=true."
        )
    is_numbered = all(map(str.isdecimal, wanted))
    require_columns(path, names, wanted, " If it has no header row, set data.header=false." * is_numbered)
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ConfigError(f'{path}, row {index + 1}: two columns are named "{twice[0]}". Rename one.')
    return names, index + 1


def require_columns(path: Path, names: Sequence[str], wanted: Sequence[str], hint: str = "") -> None:
    found = {*respelt(names, wanted)}
    for name in wanted:
        if name not in found:
            if len(alike := [other for other in names if folded(other) == folded(name)]) > 1:
                raise ConfigError(f'{path}: "{name}" may be the column "{alike[0]}" or "{alike[1]}". Spell it as one.')
            raise MissingColumn(f'{path} has no column "{name}". {suggestion(name, filter(None, names))}{hint}')


def _is_data(row: list[str], below: Head, wanted: Sequence[str]) -> bool:
    numbers, texts, repeated = [], 0, 0
    for place, cell in enumerate(row):
        column = [cells[place] for cells in below if place < len(cells) and cells[place].lower() not in MISSING]
        if marks(cell):
            numbers.append(cell)
        elif cell.lower() not in MISSING:
            if cell not in column and (cell in wanted or 2 * sum(bool(marks(c)) for c in column) > len(column)):
                return False
            texts, repeated = texts + 1, repeated + (cell in column)
    if len(numbers) > 1 and all(map(str.isdecimal, numbers)):
        steps = {b - a for a, b in pairwise(map(int, numbers))}
        if steps == {1} and not repeated and (len(numbers) > 2 or int(numbers[0]) > 1800) and {*wanted} <= {*row}:
            return False  # Years, or the 0, 1, 2 of pandas.
    return bool(numbers) or (repeated == texts > 1 and row not in below)
