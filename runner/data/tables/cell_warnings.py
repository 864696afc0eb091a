"""Cells that can be read, but probably not as their author meant them."""

import logging
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import polars as pl

from runner.data.tables.cells import Missing, is_number, is_plain_number, tally
from runner.data.tables.names import ID_NAME
from runner.data.tables.sheet import Sheet, first
from runner.errors import ConfigError

log = logging.getLogger(__name__)
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_WITH_UNIT = re.compile(r"[+-]?\d[\d.,]*\s*([^\d\s.,]+)")
_FEW_SIZES = 10  # "2 doors" and "4 doors" are fine as categories
_FEW_ROWS = 20  # Fewer may all differ, or count up, by chance.
_LETTERED = r"^\p{L}.*\d|\d[\p{L}-]+\d"
_MARK = re.compile(r"-?9{2,}(\.9+)?|-\d+00|-1")


def refuse_total(sheet: Sheet) -> None:
    for name, cells in sheet.columns.items():
        if cells.dtype == pl.String and _TOTAL.fullmatch(cells[-1]) and (cells == cells[-1]).sum() == 1:
            raise ConfigError(
                f'{sheet.where(-1, name)}: "{cells[-1]}" makes the last row look like a total. '
                "Remove it, or move it up if it is data."
            )


def warn_about_categories(sheet: Sheet, name: str, categories: Sequence[str]) -> None:
    cells = sheet.text(name)

    def where(category: str) -> str:
        return f'{sheet.where(first(cells == category) or 0, name)}: "{category}"'

    amounts = [_WITH_UNIT.fullmatch(category) for category in categories if category]
    if len(amounts) > _FEW_SIZES and all(amounts):
        log.warning(
            f"{where(next(filter(None, categories)))} and the rest are read as categories. "
            "If they are amounts, remove the unit from the cells."
        )
    spellings: dict[str, str] = {}
    for category in categories:
        other = spellings.setdefault(unicodedata.normalize("NFKC", category).casefold().rstrip("."), category)
        if other != category:
            rare, usual = sorted((category, other), key=lambda each: (cells == each).sum())
            log.warning(f'{where(rare)} and "{usual}" are two categories. If they are one, spell them alike.')
            return


def is_row_number(name: str, values: np.ndarray) -> bool:
    """Whether the values count up by one (and are no years), or are distinct whole numbers named like an id."""
    if len(values) < _FEW_ROWS or not (values == np.floor(values)).all():
        return False
    is_named = bool(ID_NAME.search(name))
    counts = np.ptp(values) == len(values) - 1 and not 1800 <= values.min() <= values.max() <= 2100
    if not (is_named or counts):
        return False
    return bool(np.count_nonzero(np.diff(np.sort(values))) + 1 >= len(values) * (0.95 if is_named else 1))


def is_codes(cells: pl.Series) -> bool:
    """Whether a column holds codes such as A-1042: nearly all differ, and too many have letters to be typos."""
    if cells.dtype != pl.String or cells.head(1000).str.contains(r"^[+-]?\d*[.,]\d+$").any():
        return False
    texts, counts = tally(cells)
    size, lettered = int(counts.sum()), int(counts.filter(texts.str.contains(rf"^0\d+$|{_LETTERED}")).sum())
    return size >= _FEW_ROWS and lettered >= max(3, size / 20) and len(texts) > 0.9 * size


def is_dotted(cells: pl.Series, missing: Missing) -> bool:
    """Whether most cells are digits with dots that no number has, as in times of day, dates and versions."""
    texts, counts = _some(cells, missing)
    return 2 * counts.filter(texts.str.contains(r"^\d+(\.\d+){2,}$") & ~is_plain_number(texts)).sum() > counts.sum()


def code_among_numbers(cells: pl.Series, missing: Missing) -> str | None:
    """One of the codes, if the cells are whole numbers and too many different codes with letters to be typos."""
    texts, counts = _some(cells, missing)
    is_code = texts.str.contains(_LETTERED) & ~is_number(texts)
    if counts.sum() < _FEW_ROWS or texts.str.contains(r"^[+-]?\d*[.,]\d+$").any():
        return None
    is_many = is_code.sum() >= 3 and counts.filter(is_code).sum() >= counts.sum() / 20
    return str(texts.filter(is_code).min()) if is_many else None


def _some(cells: pl.Series, missing: Missing) -> tuple[pl.Series, pl.Series]:
    return tally(cells.gather_every((len(cells) // 2000) | 1).cast(pl.String), missing)


def warn_about_extremes(sheet: Sheet, name: str, values: np.ndarray) -> None:
    """Warns of a value that is repeated and far outside the rest."""
    if np.isnan(values).all():
        return
    for value in (np.nanmin(values), np.nanmax(values)):
        is_it, text = values == value, f"{value:.15g}"
        if not value or (count := np.count_nonzero(is_it)) < 2:
            continue
        rest = values[~is_it & ~np.isnan(values)]
        if len(np.unique(rest[:: len(rest) // 1000 + 1])) < 5:
            continue
        gap = np.abs(rest - value).min()
        is_usual = _MARK.fullmatch(text) and (gap > 3 * rest.std() or value <= -99 < 0 <= rest.min())
        if is_usual or gap > 5 * np.ptp(rest):
            log.warning(
                f"{sheet.where(int(is_it.argmax()), name)}: {text} occurs {count} times, far outside the other values "
                f"({rest.min():g} to {rest.max():g}). If it stands for a missing value, set 'data.missing=[{text}]'."
            )


def warn_about_date_order(sheet: Sheet, name: str, seconds: np.ndarray) -> None:
    """Warn that a table in the order of its dates is split at random."""
    steps = np.diff(seconds[~np.isnan(seconds)])
    rising, falling = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    if rising + falling >= 5 and max(rising, falling) >= 0.95 * (rising + falling):
        log.warning(
            f'{sheet.path} is ordered by the dates in "{name}" and split at random, so its scores may say little of '
            f"the future. To validate on the latest rows, set data.split_by={name}."
        )
