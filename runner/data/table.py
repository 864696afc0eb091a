"""Rows of a CSV file as standardised features and a target."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import TensorDataset

from runner.config.checks import Count, Fraction, Whole
from runner.data.arrays import Portion
from runner.data.cells import is_numeric, read_numbers
from runner.data.digests import Digests, digest, file_digest
from runner.data.doubts import question_categories, refuse_total
from runner.data.sheet import Sheet, read_sheet
from runner.data.splitting import cut_off_test, fold_indices, split_indices
from runner.errors import ConfigError, suggestion

log = logging.getLogger(__name__)
Decimal = Literal["point", "comma"]
# By column name: {"mean", "std"} for numbers, or {"categories"} for text.
Columns = dict[str, dict[str, Any]]
_MARKS = {"point": ".", "comma": ",", None: None}
_MOST_CATEGORIES = 1000


class Table(TensorDataset):
    """`columns` and `classes` come from the training rows; the validation set is given them."""

    def __init__(
        self,
        path: str,
        target: str | int,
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
    ) -> None:
        name, mark = str(target), _MARKS[decimal]
        file = Path(val_path if val_path and split == "val" else path).expanduser()
        if columns and name in columns:
            raise ConfigError(
                f'data.target: "{name}" is one of the inputs of this run\'s model. Start a new run for it.'
            )
        as_text, dropped = list(map(str, categorical)), list(map(str, drop))
        if columns and (used := {*dropped} & {*columns} | {*as_text} & {*_numeric(columns)}):
            raise ConfigError(
                f'data.drop, data.categorical: the model has learnt "{min(used)}" as it is. Leave it out.'
            )
        sheet = read_sheet(file, [name, *(columns or [*as_text, *dropped])], encoding)
        refuse_total(sheet)
        has_amounts = (target_kind or ("number" if is_numeric(sheet.columns[name]) else "class")) == "number"
        rows = np.arange(len(sheet.rows))
        if split != "all" and not (val_path and split == "val"):
            labels = np.array(sheet.columns[name]) if folds and not has_amounts else None
            rows = _rows(len(rows), split, 0 if val_path else val_share, test_share, seed, folds, fold, labels)
        source = file_digest(file)
        self._digests = Digests(source, digest(source, name, rows), len(rows) < len(sheet.rows))
        self.columns = columns or _fit(sheet, rows, [name, *dropped], as_text, mark)
        self.classes = classes
        if has_amounts:
            targets = _amounts(sheet, name, [name, *_numeric(self.columns)], mark)
        else:
            self.classes = classes or _class_names(sheet, name)
            targets = _labels(sheet, name, self.classes)
        super().__init__(encode(sheet, self.columns, mark, rows), targets[rows])

    def facts(self) -> dict[str, Any]:
        return {"columns": self.columns, "classes": self.classes}

    def content_digests(self) -> Digests:
        return self._digests


class Rows:
    """Rows without a target, for `predict`."""

    def __init__(
        self, paths: Sequence[Path], columns: Columns, decimal: Decimal | None = None, encoding: str | None = None
    ) -> None:
        sheets = [read_sheet(path, list(columns), encoding) for path in paths]
        parts = [encode(sheet, columns, _MARKS[decimal], np.arange(len(sheet.rows))) for sheet in sheets]
        self.features = torch.cat(parts)
        self.origins = [(str(sheet.path), row) for sheet in sheets for row in sheet.rows]

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.features[index]

    def origin(self, index: int) -> dict[str, Any]:
        return dict(zip(("input", "row"), self.origins[index], strict=True))


def encode(sheet: Sheet, columns: Columns, mark: str | None, rows: np.ndarray) -> torch.Tensor:
    """Numbers standardised, with the mean for a missing one; text one-hot, with zeros for a new category."""
    numbers = read_numbers(sheet, _numeric(columns), mark)
    parts = []
    for name, column in columns.items():
        if name in numbers:
            values = numbers[name][rows]
            _report(sheet, name, rows[np.isnan(values)], "have no number, and get the training mean")
            parts.append(np.nan_to_num((values - column["mean"]) / column["std"])[:, None])
        else:
            places = {category: place for place, category in enumerate(column["categories"])}
            codes = np.array([places.get(cell, -1) for cell in sheet.columns[name]])[rows]
            _report(sheet, name, rows[codes < 0], "have a category that no training row has, and count as none")
            parts.append(codes[:, None] == np.arange(len(places)))
    return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32))


def _rows(
    size: int,
    split: str,
    val_share: float,
    test_share: float,
    seed: int,
    folds: int | None,
    fold: int,
    labels: np.ndarray | None,
) -> np.ndarray:
    """Both shares are of the whole file. The test rows are taken first, and are in no fold."""
    rest, test = cut_off_test(size, test_share) if test_share else (np.arange(size), np.arange(0))
    if split == "test":
        return test
    if folds:
        return rest[fold_indices(len(rest), folds, fold, split, None if labels is None else labels[rest])]
    if val_share + test_share >= 1:
        raise ConfigError("data.val_share and data.test_share leave no rows to train on. Lower one.")
    return rest[split_indices(len(rest), val_share * (size / len(rest)), seed, split)]


def _numeric(columns: Columns) -> list[str]:
    return [name for name, column in columns.items() if "mean" in column]


def _report(sheet: Sheet, name: str, indices: np.ndarray, what: str) -> None:
    if len(indices):
        log.warning(f"{len(indices)} cells {what}. The first: {sheet.where(indices[0], name)}.")


def _fit(sheet: Sheet, rows: np.ndarray, skipped: list[str], as_text: list[str], mark: str | None) -> Columns:
    names = [name for name, cells in sheet.columns.items() if name not in skipped and any(cells)]
    numbers = read_numbers(sheet, [n for n in names if n not in as_text and is_numeric(sheet.columns[n])], mark)
    columns: Columns = {}
    for name in names:
        if name in numbers:
            values = numbers[name][rows]
            present = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
            columns[name] = {"mean": float(present.mean()), "std": float(present.std()) if np.ptp(present) else 1.0}
            continue
        cells = sheet.columns[name]
        categories = sorted({cells[row] for row in rows})
        if name not in as_text and len(categories) > min(_MOST_CATEGORIES, max(50, len(rows) / 2)):
            log.warning(
                f'{sheet.path}: column "{name}" has {len(categories)} different texts, such as "{categories[-1]}", '
                "too many to learn from, and is left out. List it in data.drop, or in data.categorical to keep it."
            )
            continue
        columns[name] = {"categories": categories}
        question_categories(sheet, name, categories)
        _report(sheet, name, np.array([row for row in rows if not cells[row]]), "are empty, and form a category")
    if not columns:
        raise ConfigError(f"{sheet.path} has no column to learn from beside data.target.")
    text = [f"{name} ({len(column['categories'])})" for name, column in columns.items() if name not in numbers]
    log.info(f"{sheet.path}: {len(numbers)} columns of numbers; of categories: {', '.join(text) or 'none'}")
    return columns


def _amounts(sheet: Sheet, name: str, numeric: list[str], mark: str | None) -> torch.Tensor:
    values = read_numbers(sheet, numeric, mark)[name]  # The other columns help to tell the decimal mark.
    if len(missing := np.flatnonzero(np.isnan(values))):
        raise ConfigError(f"{sheet.where(missing[0], name)}: the target is missing. Fill it in, or remove the row.")
    return torch.from_numpy(values.astype(np.float32))


def _class_names(sheet: Sheet, name: str) -> list[str]:
    classes = sorted(set(sheet.columns[name]) - {""})
    if len(classes) > max(20, len(sheet.rows) / 2) and is_numeric(sheet.columns[name]):
        raise ConfigError(
            f'data.target: "{name}" has {len(classes)} different numbers, not classes. Use task=regression.'
        )
    question_categories(sheet, name, classes)
    return classes


def _labels(sheet: Sheet, name: str, classes: Sequence[str]) -> torch.Tensor:
    numbers = {label: number for number, label in enumerate(classes)}
    for index, cell in enumerate(sheet.columns[name]):
        if not cell:
            raise ConfigError(f"{sheet.where(index, name)}: the target is missing. Fill it in, or remove the row.")
        if cell not in numbers:
            raise ConfigError(
                f'{sheet.where(index, name)}: training has no class "{cell}". {suggestion(cell, classes)}'
            )
    return torch.tensor([numbers[cell] for cell in sheet.columns[name]])
