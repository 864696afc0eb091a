"""Rows of a table as standardised features and a target."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from runner.config.checks import Count, Fraction, Whole
from runner.config.settings import Dates, Marks
from runner.data.digests import Digests, digest, file_digest
from runner.data.images.arrays import Portion
from runner.data.limits import check_file
from runner.errors import ConfigError, require
from runner.loader.packed import Packed
from runner.protocols import Row

if TYPE_CHECKING:  # Polars is imported only to read: a parent checks this file's arguments, and then forks.
    from runner.data.tables.columns import Spelling
    from runner.data.tables.sheet import Sheet

log = logging.getLogger(__name__)
Decimal = Literal["point", "comma"]
# By column name: {"mean", "std"} for numbers, with {"dates", "periods"} for dates, or {"categories"} for text.
Columns = dict[str, dict[str, Any]]
_MARKS = {"point": ".", "comma": ",", None: None}
# The sheet that a training set has read, until the next set is made: validation is mostly cut from the same file.
_last_sheet: dict[object, "Sheet"] = {}


class Table(Packed):
    """`columns` and `classes` come from the training rows; the validation set is given them.

    The defaults of `header`, `dates`, `ids` and `exact_targets` are those of runs that were stored without them.
    """

    def __init__(
        self,
        path: str,
        target: str | int | Sequence[str | int],
        split: Portion | Literal["test"],
        target_kind: Literal["class", "number"] | None = None,
        val_path: str | None = None,
        val_share: Fraction = 0.2,
        seed: Whole = 0,
        categorical: Sequence[str | int] = (),
        drop: Sequence[str | int] = (),
        decimal: Decimal | None = None,
        encoding: str | None = None,
        columns: Columns | None = None,
        classes: Sequence[str] | None = None,
        test_share: Fraction = 0,
        folds: Count | None = None,
        fold: Whole = 0,
        header: bool | None = True,
        missing: Marks = (),
        missing_target: Literal["error", "drop"] = "error",
        dates: Dates = "text",
        ids: Literal["drop", "keep"] = "keep",
        split_by: str | int | None = None,
        split_as: Literal["time", "group"] | None = None,
        exact_targets: bool = False,
        stratify_groups: bool = False,
        multilabel: bool = False,
    ) -> None:
        spelling = _spelling(decimal, missing, dates)
        from runner.data.tables import cell_warnings, cells
        from runner.data.tables.columns import encode, fit, numeric
        from runner.data.tables.dates import is_dates
        from runner.data.tables.files import MAX_MIB, read_sheet
        from runner.data.tables.id_columns import Ids
        from runner.data.tables.row_split import RowSplit, group_names, group_numbers, refuse_unused_time
        from runner.data.tables.tags import column_names, read_tags
        from runner.data.tables.targets import needs_double, read_labels

        names, self._is_tagged = column_names("data.target", target), multilabel or not isinstance(target, str | int)
        name, is_apart = names[0], bool(val_path and split == "val")
        file = Path(val_path if val_path and is_apart else path).expanduser()
        as_text, dropped = list(map(str, categorical)), list(map(str, drop))
        for each in names:
            _keep_inputs(columns or {}, each, as_text, dropped)
        if split_as and split_by is None:
            raise ConfigError("data.split_as needs data.split_by, the column to split by.")
        is_cut = split != "all" and not is_apart
        by = [] if split_by is None else [str(split_by)]

        check_file(file, MAX_MIB, "a table")
        source = file_digest(file)
        wanted = [*names, *(by if is_cut else ()), *(columns or [*as_text, *dropped])]
        spelt = {*as_text, *by, *_categorical(columns or {}), *([] if target_kind == "number" else names)}
        key = (file, source, name, encoding, decimal, header is False)
        sheet = _last_sheet.pop(key, None)
        _last_sheet.clear()
        if not (sheet and columns and {*wanted} <= {*sheet.columns} and not any(map(sheet.is_typed, spelt))):
            sheet = read_sheet(file, wanted, encoding, header, None if decimal == "comma" else spelt)
        cell_warnings.refuse_total(sheet)

        self.classes, labels = classes, None
        if self._is_tagged:
            tags = read_tags(sheet, target, classes)
            targets, self.classes = tags.encoded(classes)
            is_absent = np.zeros(len(targets), bool)
            if split == "train":
                tags.announce()
        elif target_kind == "class" or (
            not target_kind and not cells.is_numeric(sheet.columns[name], spelling.missing)
        ):
            labels, self.classes = read_labels(sheet, name, classes, spelling.missing)
            targets, is_absent = labels, labels < 0
        else:
            # The other columns help to tell the decimal mark.
            others = [] if sheet.is_typed(name) else [n for n in sheet.columns if n not in (*as_text, *dropped)]
            others = numeric(columns) if columns else [n for n in others if cells.is_numeric(sheet.columns[n])]
            targets = cells.Numbers(sheet, [name, *others], spelling.mark, spelling.missing)[name]
            is_absent = np.isnan(targets)
            if not columns:
                cell_warnings.warn_about_extremes(sheet, name, targets)
        rows = _with_target(sheet, name, is_absent, missing_target, announce=split == "train" or not is_cut)
        size = len(rows)
        if labels is None and not self._is_tagged:
            targets = targets.astype(np.float64 if exact_targets and needs_double(targets[rows]) else np.float32)

        is_time = split_as == "time" or (
            not split_as and any(is_dates(sheet.columns[n], spelling.missing) for n in by if n in sheet.columns)
        )
        if is_time:
            refuse_unused_time(split, val_path, test_share)
        self.groups = group_names(sheet, by[0], rows, is_cut) if by and not is_time else None
        if is_cut:
            cut = RowSplit(split, 0 if val_path else val_share, test_share, seed, folds, fold)
            # Folds are cut in the order of the classes' names.
            ranks = None if labels is None else np.argsort(np.argsort(self.classes or []))[labels[rows]]
            strata = None if by and not (folds and stratify_groups) else ranks
            chosen = cut.choose(sheet, rows, by, spelling if is_time else None, strata)
            if self.groups is not None:
                dropped += [] if by[0] in as_text else by
                if split == "train":
                    stay = "are a group" if val_path and not test_share else "stay together"
                    unseen = " The model does not see that column, unless data.categorical lists it."
                    log.info(
                        f'data.split_by: rows with the same "{by[0]}" {stay}.'
                        f"{unseen * (by[0] in dropped)} If it is a time, set data.split_as=time."
                    )
            if folds and split != "test":
                self.fold_indices = cut.among_folds(chosen, size, group_numbers(sheet, by[0], rows) if by else None)
            rows, self.groups = rows[chosen], None if self.groups is None else self.groups[chosen]
        self._digests = Digests(source, digest(source, name, rows), len(rows) < size)
        self._file, self._rows = str(file), sheet.rows[rows]
        is_random = len(rows) < size and not by
        self.columns = columns or fit(sheet, rows, [*names, *dropped], as_text, spelling, ids == "drop", is_random)
        self._ids = Ids(sheet, rows, self.columns, names)
        super().__init__(*encode(sheet, self.columns, spelling, rows), torch.from_numpy(targets[rows]))
        if split == "train" and len(rows) < size and not val_path:
            _last_sheet[key] = sheet

    def origin(self, index: int) -> Row:
        return {"input": self._file, "row": int(self._rows[index]), **self._ids[index]}

    def facts(self) -> dict[str, Any]:
        return {"columns": self.columns, "classes": self.classes} | ({"task": "multilabel"} if self._is_tagged else {})

    def content_digests(self) -> Digests:
        return self._digests


class Rows:
    """Rows without a target, for `predict`."""

    def __init__(
        self,
        paths: Sequence[Path],
        columns: Columns,
        decimal: Decimal | None = None,
        encoding: str | None = None,
        header: bool | None = True,
        missing: Marks = (),
        dates: Dates = "text",
    ) -> None:
        spelling = _spelling(decimal, missing, dates)
        from runner.data.tables.columns import encode
        from runner.data.tables.files import read_sheet
        from runner.data.tables.id_columns import Ids, with_same_names

        spelt = None if decimal == "comma" else _categorical(columns)
        sheets = [read_sheet(path, list(columns), encoding, header, spelt) for path in paths]
        encoded = [encode(sheet, columns, spelling, np.arange(len(sheet.rows))) for sheet in sheets]
        values, codes, one_hots = zip(*encoded, strict=True)
        self._values, self._codes, self._one_hot = torch.cat(values), torch.cat(codes), one_hots[0]
        self.origins = [(file, row) for sheet in sheets for file in [str(sheet.path)] for row in sheet.rows.tolist()]
        self._ids = [Ids(sheet, np.arange(len(sheet.rows)), columns) for sheet in sheets]
        self._no_ids = with_same_names(self._ids)
        self._starts = [0, *accumulate(len(sheet.rows) for sheet in sheets)]

    @property
    def features(self) -> torch.Tensor:
        return self._one_hot(self._values, self._codes)

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._one_hot(self._values[index], self._codes[index])

    def origin(self, index: int) -> dict[str, Any]:
        (file, row), index = self.origins[index], index % len(self)
        part = bisect_right(self._starts, index) - 1
        return {"input": file, "row": row, **self._no_ids, **self._ids[part][index - self._starts[part]]}


def _spelling(decimal: Decimal | None, missing: Marks, dates: Dates) -> "Spelling":
    require("polars", "tables")
    from runner.data.tables.columns import Spelling

    return Spelling(_MARKS[decimal], [missing] if isinstance(missing, int | float | str) else missing, dates)


def _categorical(columns: Columns) -> list[str]:
    return [name for name, column in columns.items() if "categories" in column]


def _keep_inputs(columns: Columns, target: str, as_text: list[str], dropped: list[str]) -> None:
    if target in columns:
        raise ConfigError(f'data.target: "{target}" is one of the inputs of this run\'s model. Start a new run for it.')
    if used := {*dropped} & {*columns} | {*as_text} & {*columns} - {*_categorical(columns)}:
        raise ConfigError(
            f'data.drop, data.categorical: the model was trained with the column "{min(used)}", so how it is read '
            "cannot change. Remove it from that list."
        )


def _with_target(sheet: "Sheet", name: str, is_absent: np.ndarray, missing_target: str, announce: bool) -> np.ndarray:
    if is_absent.any():
        where = sheet.where(int(is_absent.argmax()), name)
        if is_absent.all():
            raise ConfigError(f"{where}: the target is missing, as in every row. Check data.target.")
        if missing_target != "drop":
            raise ConfigError(f"{where}: the target is missing. Fill it in, or set data.missing_target=drop.")
        if announce:
            log.warning(f"{is_absent.sum()} rows have no target, and are skipped. The first: {where}.")
    return np.flatnonzero(~is_absent)
