"""The columns that tell a table's rows apart, kept as they are spelt for `origin`."""

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import polars as pl

from runner.data.tables.cell_warnings import is_codes, is_row_number
from runner.data.tables.names import id_names, output_name
from runner.data.tables.sheet import Sheet
from runner.protocols import Row

_SEEN = 1000  # rows that show whether a column has codes
_LONGEST = 64  # A longer cell is a text, although it has digits.
_CODE = re.compile(r"0\d+|(?=.*\d)(?=.*[^\W\d])\S+")


class Ids:
    """The ids of a sheet's `rows`. Neither the model's `inputs` nor the `others`, such as the target, count as ids."""

    def __init__(self, sheet: Sheet, rows: np.ndarray, inputs: Collection[str], others: Collection[str] = ()) -> None:
        names = [name for name in sheet.columns if name not in others]
        unused = (name for name in names if name not in inputs and _tells_apart(name, sheet.columns[name]))
        chosen = id_names(names, inputs) or list(filter(None, [next(unused, None)]))
        self.columns = {output_name(name, chosen): _Cells(sheet, name, rows) for name in chosen}

    def __getitem__(self, index: int) -> Row:
        return {name: cells[index] for name, cells in self.columns.items()}


def with_same_names(files: Sequence[Ids]) -> dict[str, None]:
    """Spells each id column as the first file does. Returns them all as empty, for a file that lacks one."""
    first: dict[str, str] = {}
    for ids in files:
        if _differ(ids.columns):
            ids.columns = {first.setdefault(name.casefold(), name): cells for name, cells in ids.columns.items()}
    return dict.fromkeys(name for ids in files for name in ids.columns)


def _differ(names: Iterable[str]) -> bool:
    folded = [name.casefold() for name in names]
    return len({*folded}) == len(folded)


def _tells_apart(name: str, cells: pl.Series) -> bool:
    if cells.dtype == pl.String:
        top = cells.head(_SEEN)
        if top.str.len_chars().gt(_LONGEST).any():
            return False
        if is_codes(top) or (top.is_unique().all() and all(map(_CODE.fullmatch, top))):
            return True
    return is_row_number(name, cells.cast(pl.Float64, strict=False).to_numpy())


class _Cells:
    """Whole numbers in an array, or texts end to end. A Python object for each would take several times the memory."""

    def __init__(self, sheet: Sheet, name: str, rows: np.ndarray) -> None:
        cells, self._bytes = sheet.columns[name], None
        if cells.dtype.is_integer() and cells.dtype != pl.Int128 and not cells.has_nulls():
            self._numbers = cells.to_numpy()[rows]
        else:
            texts = sheet.text(name).gather(rows)
            self._bytes = texts.str.join("").cast(pl.Binary).item()
            self._numbers = np.append(0, texts.str.len_bytes().to_numpy().cumsum(dtype=np.int64))  # where each starts

    def __getitem__(self, index: int) -> str:
        if self._bytes is None:
            return str(self._numbers.item(index))
        start = int(index) % (len(self._numbers) - 1)
        return self._bytes[self._numbers.item(start) : self._numbers.item(start + 1)].decode()
