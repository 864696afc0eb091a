"""What a model learns from: each column's statistics or categories, and the features that they give."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import torch

from runner.data.tables import cell_warnings
from runner.data.tables.cells import Missing, Numbers, is_numeric
from runner.data.tables.dates import ORDERS, is_dates, periods, read_dates
from runner.data.tables.sheet import Sheet, is_filled
from runner.errors import ConfigError, suggestion
from runner.loader.packed import OneHot

log = logging.getLogger(__name__)
Columns = dict[str, dict[str, Any]]
_MOST_CATEGORIES = 1000


@dataclass(frozen=True)
class Spelling:
    """How the user says that cells are written."""

    mark: str | None = None
    missing: Missing = ()
    dates: str = "text"


def numeric(columns: Columns) -> list[str]:
    return [name for name, column in columns.items() if "mean" in column and "dates" not in column]


def places(cells: pl.Series, names: Sequence[str]) -> np.ndarray:
    """Each cell's index in `names`, or -1. Spellings of one value, such as 2 and 2.0, count as equal."""
    found = _exact_places(cells, names)
    if not (found < 0).any():
        return found
    values = _values(pl.Series(names, dtype=pl.String))
    is_plain = values.is_unique()
    # The last entry is for the place -1.
    owners = np.append(np.flatnonzero(is_plain.to_numpy()), -1).astype(np.int32)
    return np.where(found < 0, owners[_exact_places(_values(cells), values.filter(is_plain).to_list())], found)


def _exact_places(cells: pl.Series, names: Sequence[str]) -> np.ndarray:
    return cells.cast(pl.Enum(names), strict=False).to_physical().cast(pl.Int32).fill_null(-1).to_numpy()


def _values(cells: pl.Series) -> pl.Series:
    """One spelling for True and TRUE, for 2, 2.0 and 2,00, and for a moment with or without its zeros."""
    truths = cells.str.replace("(?i)^true$", "true").str.replace("(?i)^false$", "false")
    numbers = truths.str.replace(r"^(-?\d+)[.,]00?$", "$1").str.replace(r"^(-?\d+)[.,](\d?[1-9])0?$", "$1.$2")
    moments = numbers.str.replace(r"^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(\.0+)?$", "$1 $2")
    return moments.str.strip_suffix(" 00:00:00")


def fit(
    sheet: Sheet,
    rows: np.ndarray,
    skipped: Collection[str],
    as_text: Collection[str],
    spelling: Spelling,
    drops_ids: bool,
    is_random: bool,
) -> Columns:
    """The statistics or categories of each column, from the training `rows`. `is_random`: the split is random."""
    names = [name for name, cells in sheet.columns.items() if name not in skipped and is_filled(cells).any()]
    free, missing = [name for name in names if name not in as_text], spelling.missing
    dated = [name for name in free if spelling.dates != "text" and is_dates(sheet.columns[name], missing)]
    ids = [name for name in free if drops_ids and name not in dated and cell_warnings.is_codes(sheet.columns[name])]
    amounts = [name for name in free if name not in (*dated, *ids) and is_numeric(sheet.columns[name], missing)]
    for name in [name for name in amounts if not sheet.is_typed(name)]:
        cells = sheet.columns[name]
        if cell_warnings.is_dotted(cells, missing):
            amounts.remove(name)
        elif code := cell_warnings.code_among_numbers(cells, missing):
            amounts.remove(name)
            if drops_ids and 2 * cells.n_unique() > len(cells):
                ids.append(name)
            else:
                log.warning(
                    f'{sheet.path}: column "{name}" has codes such as "{code}" among its numbers, so all are read as '
                    "text. If they are amounts, correct those cells. List it in data.categorical to silence this."
                )
    numbers = Numbers(sheet, amounts, spelling.mark, missing)
    columns: Columns = {}
    marked = {"missing": list(missing)} if missing else {}
    for name in names:
        if name in dated:
            seconds, order = read_dates(sheet, name, spelling.dates, missing)
            if is_random:
                cell_warnings.warn_about_date_order(sheet, name, seconds)
            present = _present(seconds[rows])
            columns[name] = {"dates": order, **_statistics(present), "periods": periods(present), **marked}
        elif name in amounts:
            values = numbers[name]
            if drops_ids and cell_warnings.is_row_number(name, values):
                ids.append(name)
            cell_warnings.warn_about_extremes(sheet, name, values)
            columns[name] = _statistics(_present(values[rows])) | marked
        elif name not in ids and (categories := _categories(sheet, name, rows, name in as_text)):
            columns[name] = {"categories": categories}
    for name in ids:
        what = "only numbers the rows" if name in amounts else "has codes that are mostly different"
        if list(columns) == [name]:
            log.warning(f'{sheet.path}: column "{name}" {what}, but is kept: there is no other to learn from.')
            continue
        columns.pop(name, None)
        keep = "set data.ids=keep" if name in amounts else "in data.categorical"
        log.warning(
            f'{sheet.path}: column "{name}" {what}, and is left out. List it in data.drop, or {keep} to keep it.'
        )
    if not columns:
        raise ConfigError(f"{sheet.path} has no column to learn from beside data.target.")
    text = [f"{name} ({len(column['categories'])})" for name, column in columns.items() if "categories" in column]
    dates = f"; of dates: {', '.join(dated)} (data.dates=text reads them as categories)" if dated else ""
    log.info(
        f"{sheet.path}: {len(numeric(columns))} columns of numbers; of categories: {', '.join(text) or 'none'}{dates}"
    )
    return columns


def encode(
    sheet: Sheet, columns: Columns, spelling: Spelling, rows: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor, OneHot]:
    """The standardised numbers (a missing one gets the mean), the category indices, and their one-hot encoder."""
    numbers = Numbers(sheet, numeric(columns), spelling.mark, spelling.missing)
    slots: list[int] = []
    starts: list[int] = []
    width = 0
    count = sum(1 + 2 * len(column.get("periods", ())) for column in columns.values() if "mean" in column)
    values = np.empty((len(rows), count), np.float32)
    codes = np.empty((len(rows), sum("categories" in column for column in columns.values())), np.int32)
    for name, column in columns.items():
        if "categories" in column:
            codes[:, len(starts)] = found = places(sheet.text(name), column["categories"])[rows]
            if len(unknown := rows[found < 0]):
                cell = sheet.text(name)[int(unknown[0])]
                what = f'A category that no training row has, such as "{cell}", is encoded as no category'
                _report(sheet, name, unknown, what, f" {suggestion(cell, column['categories'])}")
            starts.append(width)
            width += len(column["categories"])
            continue
        if "dates" in column:
            order = spelling.dates if spelling.dates in ORDERS else column["dates"]
            found = read_dates(sheet, name, order, spelling.missing)[0][rows]
        else:
            found = numbers[name][rows]
        _report(sheet, name, rows[np.isnan(found)], "A cell with no number gets the training mean")
        waves = [wave(2 * np.pi * found / cycle) for cycle in column.get("periods", ()) for wave in (np.sin, np.cos)]
        for feature in ((found - column["mean"]) / column["std"], *waves):
            feature[np.isnan(feature)] = 0
            values[:, len(slots)] = feature
            slots.append(width)
            width += 1
    one_hot = OneHot(torch.tensor(slots, dtype=torch.long), torch.tensor(starts, dtype=torch.long), width)
    return torch.from_numpy(values), torch.from_numpy(codes), one_hot


def _present(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)


def _statistics(values: np.ndarray) -> dict[str, Any]:
    # With NumPy: stored runs depend on the order in which it sums.
    return {"mean": float(values.mean()), "std": float(values.std()) if np.ptp(values) else 1.0}


def _categories(sheet: Sheet, name: str, rows: np.ndarray, is_forced: bool) -> list[str]:
    cells = sheet.text(name).gather(rows)
    distinct = cells.unique()
    if not is_forced and len(distinct) > min(_MOST_CATEGORIES, max(50, len(rows) / 2)):
        log.warning(
            f'{sheet.path}: column "{name}" has {len(distinct)} different texts, such as "{distinct.max()!s}", '
            "too many to learn from, and is skipped. List it in data.drop to silence this, or in data.categorical to "
            "keep it."
        )
        return []
    categories = sorted(distinct)
    cell_warnings.warn_about_categories(sheet, name, categories)
    _report(sheet, name, rows[(cells == "").to_numpy()], "Empty cells form a category")
    return categories


def _report(sheet: Sheet, name: str, indices: np.ndarray, what: str, advice: str = "") -> None:
    if len(indices):
        log.warning(f"{what}: {len(indices)} here, the first in {sheet.where(indices[0], name)}.{advice}")
