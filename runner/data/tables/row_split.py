"""Which of a table's rows a split has: at random, by group or by time."""

import logging
from dataclasses import dataclass

import numpy as np

from runner.data.splitting import cut_off_test, fold_indices, split_indices
from runner.data.tables.cells import Numbers
from runner.data.tables.columns import Spelling
from runner.data.tables.dates import is_dates, read_dates
from runner.data.tables.sheet import Sheet, is_filled
from runner.errors import ConfigError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RowSplit:
    """Both shares are of the whole file. The test rows are taken first, and are in no fold."""

    split: str
    val_share: float
    test_share: float
    seed: int
    folds: int | None
    fold: int

    def __post_init__(self) -> None:
        if not self.folds and self.val_share + self.test_share >= 1:
            raise ConfigError("data.val_share and data.test_share leave no rows to train on. Lower one.")

    def at_random(self, size: int, labels: np.ndarray | None = None) -> np.ndarray:
        rest, test = cut_off_test(size, self.test_share) if self.test_share else (np.arange(size), np.arange(0))
        if self.split == "test":
            return test
        if self.folds:
            strata = None if labels is None else labels[rest]
            return rest[fold_indices(len(rest), self.folds, self.fold, self.split, strata)]
        return rest[split_indices(len(rest), self.val_share * (size / len(rest)), self.seed, self.split)]

    def by(self, sheet: Sheet, name: str, rows: np.ndarray, is_time: bool, spelling: Spelling) -> np.ndarray:
        """The positions in `rows` of this split. Rows with the same value in the column `name` stay together."""
        if not is_time:
            ranks = sheet.text(name).rank("dense").to_numpy()
            keys = np.where(is_filled(sheet.columns[name]).to_numpy(), ranks, np.nan)[rows]
        elif is_dates(sheet.columns[name], spelling.missing):
            keys = read_dates(sheet, name, spelling.dates, spelling.missing)[0][rows]
        else:
            keys = Numbers(sheet, [name], spelling.mark, spelling.missing)[name][rows]
        if len(empty := rows[np.isnan(keys)]):
            raise ConfigError(
                f"{sheet.where(empty[0], name)}: data.split_by needs a value. Fill it in, or remove the row."
            )
        _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        if len(sizes) < (needed := (self.folds or 1 + bool(self.val_share)) + bool(self.test_share)):
            raise ConfigError(
                f'data.split_by: "{name}" has {len(sizes)} different values, and the splits need {needed}.'
            )
        chosen = np.flatnonzero(np.isin(groups, self._in_time(sizes) if is_time else self._of_groups(name, len(sizes))))
        if is_time and len(chosen):
            first, last = sheet.text(name).gather(rows[chosen[[keys[chosen].argmin(), keys[chosen].argmax()]]])
            log.info(f'data.split_by: {self.split} has {len(chosen)} rows, with "{name}" from {first} to {last}.')
        return chosen

    def _of_groups(self, name: str, count: int) -> np.ndarray:
        if not len(chosen := self.at_random(count)):
            raise ConfigError(f'data.split_by: none of the {count} groups in "{name}" is left for data.{self.split}.')
        return chosen

    def _in_time(self, sizes: np.ndarray) -> np.ndarray:
        """The latest moments are the test set, and those before them validation."""
        if self.folds:
            raise ConfigError(
                "data.folds cannot be combined with a data.split_by column of times: most folds would train on rows "
                "that are later than those they validate on. Leave one out, or set data.split_as=group."
            )
        before = np.cumsum(sizes) / sizes.sum()

        def edge(share: float, least: int, most: int) -> int:
            return min(max(int(np.abs(before - (1 - share)).argmin()) + 1, least), most)

        test = edge(self.test_share, 1 + bool(self.val_share), len(sizes) - 1) if self.test_share else len(sizes)
        val = edge(self.test_share + self.val_share, 1, test - 1) if self.val_share else test
        return np.arange(*{"train": (0, val), "val": (val, test), "test": (test, len(sizes))}[self.split])
