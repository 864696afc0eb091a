"""Cells that can be read, but probably not as their author meant them."""

import logging
import re
import unicodedata
from collections.abc import Sequence

from runner.data.sheet import Sheet
from runner.errors import ConfigError

log = logging.getLogger(__name__)
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_WITH_UNIT = re.compile(r"[+-]?\d[\d.,]*\s*([^\d\s.,]+)")
_FEW_SIZES = 10  # "2 doors" and "4 doors" are fine as categories


def refuse_total(sheet: Sheet) -> None:
    for name, cells in sheet.columns.items():
        if _TOTAL.fullmatch(cells[-1]) and cells.count(cells[-1]) == 1:
            raise ConfigError(
                f'{sheet.where(-1, name)}: "{cells[-1]}" makes the last row look like a total. '
                "Remove it, or move it up if it is data."
            )


def question_categories(sheet: Sheet, name: str, categories: Sequence[str]) -> None:
    cells = sheet.columns[name]
    amounts = [_WITH_UNIT.fullmatch(category) for category in categories if category]
    if len(amounts) > _FEW_SIZES and all(amounts):
        first = next(filter(None, categories))
        log.warning(
            f'{sheet.where(cells.index(first), name)}: "{first}" and the rest are read as categories. '
            "If they are amounts, remove the unit from the cells."
        )
    spellings: dict[str, str] = {}
    for category in categories:
        other = spellings.setdefault(unicodedata.normalize("NFKC", category).casefold().rstrip("."), category)
        if other != category:
            rare, usual = sorted((category, other), key=cells.count)
            log.warning(
                f'{sheet.where(cells.index(rare), name)}: "{rare}" and "{usual}" are two categories. '
                "If they are one, spell them alike."
            )
            return
