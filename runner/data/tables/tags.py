"""Several classes in a row: tags in one column, or a column of 0 and 1 for each class."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from runner.data.tables.sheet import Sheet
from runner.data.text_files import nfc
from runner.errors import ConfigError, suggestion

log = logging.getLogger(__name__)
_SEPARATORS = "|;,"
_FLAG = re.compile(r"(1(?:[.,]0+)?|true|yes)|0(?:[.,]0+)?|false|no", re.IGNORECASE)
_MISSING = ("na", "n/a", "#n/a", "nan", "null", "?", "-")


@dataclass
class Tags:
    sheet: Sheet
    columns: list[str]
    rows: list[set[str]]
    classes: list[str]
    how: str  # they were read, for the log

    def announce(self) -> None:
        log.info(f"{self.sheet.path}: a row may have several of {len(self.classes)} classes, {self.how}.")
        if unused := sorted({*self.classes}.difference(*self.rows)):
            log.warning(f'{self.sheet.path}: no row has the class "{unused[0]}", so the model cannot learn it.')
        spellings: dict[str, str] = {}
        for name in self.classes:
            if (other := spellings.setdefault(name.casefold().rstrip("."), name)) != name:
                log.warning(
                    f'{self.sheet.path}: "{name}" and "{other}" are two classes. If they are one, spell them alike.'
                )
            elif name.casefold() in _MISSING:
                log.warning(f'{self.sheet.path}: "{name}" is read as a class. Leave the cell of a row with none empty.')

    def encoded(self, classes: Sequence[str] | None) -> tuple[np.ndarray, list[str]]:
        """A 0 or 1 for each row and class, and the classes. `classes` are the training set's."""
        numbers = {name: number for number, name in enumerate(classes or self.classes)}
        if not numbers:
            raise ConfigError(f'{self.sheet.path}: the column "{self.columns[0]}" is empty. Name another.')
        targets = np.zeros((len(self.rows), len(numbers)), np.float32)
        for index, tags in enumerate(self.rows):
            for tag in sorted(tags):
                if tag not in numbers:
                    where = self.sheet.where(index, tag if tag in self.columns else self.columns[0])
                    raise ConfigError(f'{where}: training has no class "{tag}". {suggestion(tag, list(numbers))}')
                targets[index, numbers[tag]] = 1
        return targets, list(numbers)


def column_names(key: str, columns: str | int | Sequence[str | int]) -> list[str]:
    names = [str(columns)] if isinstance(columns, str | int) else list(map(str, columns))
    if not names or len({*names}) < len(names):
        raise ConfigError(f"{key}: {names} must name each class's column once.")
    return names


def is_flags(sheet: Sheet, column: str) -> bool:
    """Whether its filled cells are all 0 or 1."""
    cells = {*sheet.text(column).unique()} - {""}
    return bool(cells) and all(map(_FLAG.fullmatch, cells))


def read_tags(
    sheet: Sheet, columns: str | int | Sequence[str | int], known: Collection[str] | None = None, whole: bool = False
) -> Tags:
    """A list names columns of 0 and 1. A cell is not split at spaces if it is a `known` class, or with `whole`."""
    if not isinstance(columns, str | int):
        return _from_flags(sheet, list(map(str, columns)))
    cells = [nfc(cell) for cell in sheet.text(str(columns))]
    distinct = {*cells} - {""}
    is_listed = bool(distinct) and all(cell[0] + cell[-1] in ("[]", "()", "{}") for cell in distinct)
    mark = next((mark for mark in _SEPARATORS if any(mark in cell for cell in distinct)), None)
    mark = mark or ("," if whole else None)

    def split(cell: str) -> set[str]:
        if cell in (known or ()):
            return {cell}
        if not is_listed:
            return {tag.strip() for tag in cell.split(mark)} - {""}
        # As pandas saves a list or an array: ['rust', 'scab'], ['rust' 'scab'] or [3, 7].
        return {"".join(parts).strip() for parts in re.findall(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""", cell[1:-1])} - {""}

    tags = {cell: split(cell) for cell in {*cells}}
    classes = sorted(set[str]().union(*tags.values()))
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    between = "as lists" if is_listed else f'separated by "{mark or " "}"'
    return Tags(sheet, [str(columns)], [tags[cell] for cell in cells], classes, f'{between} in "{columns}"')


def _from_flags(sheet: Sheet, columns: list[str]) -> Tags:
    rows: list[set[str]] = [set() for _ in sheet.rows]
    for name in columns:
        cells = sheet.text(name).to_list()
        flags = {cell: _FLAG.fullmatch(cell) for cell in {*cells}}
        for index, cell in enumerate(cells):
            if not (flag := flags[cell]):
                raise ConfigError(
                    f'{sheet.where(index, name)}: "{cell}" is not 0 or 1. A list of columns is for task=multilabel, '
                    "and each needs a 0 or 1 in every row. Correct the cell, or name a single column."
                )
            if flag[1]:
                rows[index].add(name)
    return Tags(sheet, columns, rows, columns, "with a column of 0 and 1 for each")
