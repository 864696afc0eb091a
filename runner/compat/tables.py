"""The released table functions, on columns of plain text."""

from collections.abc import Sequence

import numpy as np
import polars as pl
import torch

from runner.compat.text_sheet import Sheet
from runner.data.tables import cell_warnings, sheet
from runner.data.tables import cells as _cells
from runner.data.tables import columns as _columns


def _columnar(old: Sheet) -> sheet.Sheet:
    columns = {name: pl.Series(cells, dtype=pl.String) for name, cells in old.columns.items()}
    return sheet.Sheet(old.path, columns, np.array(old.rows), old.delimiter)


def is_numeric(cells: Sequence[str]) -> bool:
    return _cells.is_numeric(pl.Series(cells, dtype=pl.String))


def read_numbers(sheet: Sheet, names: Sequence[str], decimal: str | None) -> dict[str, np.ndarray]:
    numbers = _cells.Numbers(_columnar(sheet), names, decimal)
    return {name: numbers[name].copy() for name in names}


def refuse_total(sheet: Sheet) -> None:
    cell_warnings.refuse_total(_columnar(sheet))


def question_categories(sheet: Sheet, name: str, categories: Sequence[str]) -> None:
    cell_warnings.warn_about_categories(_columnar(sheet), name, categories)


def encode(sheet: Sheet, columns: _columns.Columns, mark: str | None, rows: np.ndarray) -> torch.Tensor:
    values, codes, one_hot = _columns.encode(_columnar(sheet), columns, _columns.Spelling(mark), rows)
    return one_hot(values, codes)
