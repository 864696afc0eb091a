"""The column to predict."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from runner.data.tables.cell_warnings import warn_about_categories
from runner.data.tables.cells import Missing, is_numeric
from runner.data.tables.columns import places
from runner.data.tables.sheet import Sheet
from runner.errors import ConfigError, suggestion
from runner.tasks.target_scaling import loses_differences


def needs_double(values: np.ndarray) -> bool:
    """Whether single precision would lose the differences between these targets."""
    if not np.ptp(values):  # One row to score shows no spread.
        return bool(np.abs(values).max() > 2**24)
    return bool(loses_differences(values).any())


def read_labels(
    sheet: Sheet, name: str, classes: Sequence[str] | None, missing: Missing
) -> tuple[np.ndarray, Sequence[str]]:
    """Each row's class number, or -1 if it has none; and the classes."""
    cells = sheet.text(name)
    absent = ["", *map(str, missing)]
    if not classes:
        classes = sorted({*cells.unique()} - {*absent})
        if len(classes) > max(20, len(cells) / 2) and is_numeric(cells):
            raise ConfigError(
                f'data.target: "{name}" has {len(classes)} different numbers, not classes. Use task=regression.'
            )
        warn_about_categories(sheet, name, classes)
    labels = places(cells, classes).astype(np.int64)
    if len(unknown := np.flatnonzero((labels < 0) & ~cells.is_in(pl.Series(absent).implode()).to_numpy())):
        cell = cells[int(unknown[0])]
        raise ConfigError(
            f'{sheet.where(unknown[0], name)}: training has no class "{cell}". {suggestion(cell, classes)}'
        )
    return labels, classes
