"""Reading a column's cells as numbers, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Sequence

import numpy as np

from runner.data.sheet import Sheet
from runner.errors import ConfigError

MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"))
_GROUPERS = " \u00a0\u202f'\u2019"
_PATTERNS = {
    mark: re.compile(
        rf"[+\-\u2212]?((\d+|[1-9]\d{{0,2}}([{other}{_GROUPERS}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_CODE = re.compile(r"0\d+")  # such as 007, which is not 7
_DRESSED = re.compile(r"[(+-]?\s*([$€£¥]|[A-Z]{3} )?\s*-?[\d.,\s]*\d\s*([%$€£¥)]| [A-Z]{3})?-?")


def is_numeric(cells: Sequence[str]) -> bool:
    """Whether a column is meant as numbers. One that mostly is counts too, so that a typo is reported."""
    distinct = {cell for cell in set(cells) if cell.lower() not in MISSING}
    if not distinct or any(map(_CODE.fullmatch, distinct)):
        return False
    numbers = {cell for cell in distinct if _marks(cell) or _DRESSED.fullmatch(cell)}
    return 2 * sum(cell in numbers for cell in cells) > sum(cell in distinct for cell in cells)


def read_numbers(sheet: Sheet, names: Sequence[str], decimal: str | None) -> dict[str, np.ndarray]:
    """The named columns, with NaN for missing cells."""
    votes = {name: set() if decimal else _votes(sheet.columns[name]) for name in names}
    in_file = set().union(*votes.values())
    columns = {}
    for name in names:
        choice = votes[name] or in_file
        mark = decimal or (next(iter(choice)) if len(choice) == 1 else _usual_mark(sheet, name, bool(votes[name])))
        cells = sheet.columns[name]
        values = {cell: _number(cell, mark) for cell in dict.fromkeys(cells)}
        for cell, value in values.items():
            if value is None:
                raise ConfigError(
                    f'{sheet.where(cells.index(cell), name)}: "{cell}" is not a plain number. Correct it, or list '
                    "the column in data.categorical or data.drop; for class names use task=classification."
                )
        columns[name] = np.array([values[cell] for cell in cells], dtype=np.float64)
    return columns


def _marks(cell: str) -> list[str]:
    """The decimal marks with which the cell is a number."""
    return [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(cell)]


def _votes(cells: Sequence[str]) -> set[str]:
    return {marks[0] for marks in map(_marks, set(cells)) if len(marks) == 1}


def _usual_mark(sheet: Sheet, name: str, mixed: bool) -> str:
    """The mark that goes with the delimiter, unless a cell such as 1,234 leaves doubt."""
    usual, other = ",." if sheet.delimiter == ";" else ".,"
    for index, cell in enumerate(sheet.columns[name]):
        if other in cell and not mixed and len(_marks(cell)) == 2:
            raise ConfigError(
                f'{sheet.where(index, name)}: in "{cell}", is "{other}" the decimal mark or does it group thousands? '
                "Name the decimal mark: data.decimal=point or data.decimal=comma."
            )
    return usual


def _number(cell: str, mark: str) -> float | None:
    if cell.lower() in MISSING:
        return math.nan
    if not _PATTERNS[mark].fullmatch(cell):
        return None
    value = float(re.sub(rf"[^\d{mark}eE+-]", "", cell.replace("\u2212", "-")).replace(",", "."))
    return value if math.isfinite(value) else None
