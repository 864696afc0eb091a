"""A table as named columns, whatever file it came from."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl


@dataclass
class Sheet:
    path: Path
    # Text, with "" for an empty cell; or numbers, with null, where the file leaves no doubt of them.
    columns: dict[str, pl.Series]
    rows: np.ndarray  # each row's number, as a spreadsheet shows it
    delimiter: str = ","
    has_points: bool = False  # whether the columns that are numbers already were written with a decimal point

    def where(self, index: int, column: str) -> str:
        return f'{self.path}, row {self.rows[index]}, column "{column}"'

    def is_typed(self, name: str) -> bool:
        return self.columns[name].dtype != pl.String

    def text(self, name: str) -> pl.Series:
        cells = self.columns[name]
        if not self.is_typed(name):
            return cells
        return cells.cast(pl.String).str.strip_suffix(".0").fill_null("")  # A workbook holds 7 as 7.0.


def is_filled(cells: pl.Series) -> pl.Series:
    return cells != "" if cells.dtype == pl.String else cells.is_not_null()


def first(found: pl.Series) -> int | None:
    return found.arg_max() if found.any() else None
