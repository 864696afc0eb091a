"""Reading a column's cells as numbers, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from runner.data.tables.sheet import Sheet, first
from runner.errors import ConfigError

MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"))
CODE = r"^0[0-9]+$"  # such as 007, which is not 7
Missing = Sequence[float | str]  # what else stands for a missing value
_GROUPERS = " \u00a0\u202f'\u2019"
_PATTERNS = {
    mark: rf"^[+\-\u2212]?(([0-9]+|[1-9][0-9]{{0,2}}([{other}{_GROUPERS}][0-9]{{3}})+)([{mark}][0-9]*)?|[{mark}][0-9]+)"
    r"([eE][+-]?[0-9]+)?$"
    for mark, other in (".,", ",.")
}
_DRESSED = r"^[(+-]?\s*([$€£¥]|[A-Z]{3} )?\s*-?[\d.,\s]*\d\s*([%$€£¥)]| [A-Z]{3})?-?$"


def marks(cell: str) -> list[str]:
    """The decimal marks with which the cell is a number."""
    return [mark for mark, pattern in _PATTERNS.items() if re.fullmatch(pattern, cell)]


def is_missing(cells: pl.Series, missing: Missing = ()) -> pl.Series:
    return cells.str.to_lowercase().is_in([*MISSING, *(str(mark).lower() for mark in missing)])


def is_plain_number(cells: pl.Series) -> pl.Series:
    return cells.str.contains("|".join(_PATTERNS.values()))


def is_number(cells: pl.Series) -> pl.Series:
    return cells.str.contains("|".join([*_PATTERNS.values(), _DRESSED]))


def is_numeric(cells: pl.Series, missing: Missing = ()) -> bool:
    """Whether a column is meant as numbers. One that mostly is counts too, so that a typo is reported."""
    if cells.dtype != pl.String:
        return cells.null_count() < len(cells)
    texts, counts = tally(cells, missing)
    return 2 * counts.filter(is_number(texts)).sum() > counts.sum() and not texts.str.contains(CODE).any()


def tally(cells: pl.Series, missing: Missing = ()) -> tuple[pl.Series, pl.Series]:
    """The different texts that are not missing, and how often each occurs. A pattern then sees each just once."""
    found = cells.alias("text").value_counts()
    found = found.filter(~is_missing(found["text"], missing))
    return found["text"], found["count"]


class Numbers:
    """The named columns, each read when it is asked for. They help each other to tell the decimal mark."""

    def __init__(self, sheet: Sheet, names: Sequence[str], decimal: str | None, missing: Missing = ()) -> None:
        self.sheet, self.decimal, self.missing = sheet, decimal, missing
        self._votes = {name: set() if decimal else _votes(sheet.columns[name]) for name in names}
        self._in_file = set().union(*self._votes.values(), "." if sheet.has_points else "")

    def __getitem__(self, name: str) -> np.ndarray:
        """With NaN for missing cells."""
        cells = self.sheet.columns[name]
        values = (self._parsed(name) if cells.dtype == pl.String else cells.cast(pl.Float64)).to_numpy()
        marked = [float(mark) for mark in self.missing if not isinstance(mark, str)]
        return np.where(np.isin(values, marked), np.nan, values) if marked else values

    def _parsed(self, name: str) -> pl.Series:
        cells, choice = self.sheet.columns[name], self._votes[name] or self._in_file
        mark = self.decimal or (min(choice) if len(choice) == 1 else self._usual_mark(name))
        digits = cells.str.replace_many({"\u2212": "-", mark: "."} | dict.fromkeys({*".,", *_GROUPERS} - {mark}, ""))
        absent = is_missing(cells, self.missing)
        values = digits.cast(pl.Float64, strict=False).set(absent | ~cells.str.contains(_PATTERNS[mark]), None)
        if (index := first(~absent & ~values.is_finite().fill_null(False))) is not None:
            raise ConfigError(
                f'{self.sheet.where(index, name)}: "{cells[index]}" is not a plain number. Correct it, list the '
                "value in data.missing, or list the column in data.categorical or data.drop. If the target holds "
                "class names, use task=classification."
            )
        return values

    def _usual_mark(self, name: str) -> str:
        """The mark that goes with the delimiter, unless a cell such as 1,234 leaves doubt."""
        usual, other = ",." if self.sheet.delimiter == ";" else ".,"
        cells = self.sheet.columns[name]
        point, comma = map(cells.str.contains, _PATTERNS.values())
        index = first(point & comma & cells.str.contains(other, literal=True))
        if index is not None and not self._votes[name]:
            raise ConfigError(
                f'{self.sheet.where(index, name)}: in "{cells[index]}", is "{other}" the decimal mark or does it group '
                "thousands? Name the decimal mark: data.decimal=point or data.decimal=comma."
            )
        return usual


def _votes(cells: pl.Series) -> set[str]:
    if cells.dtype != pl.String:
        return set()
    point, comma = map(cells.str.contains, _PATTERNS.values())
    return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}
