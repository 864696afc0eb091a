"""Which of a table's rows a split has: at random, by group or by time."""

import logging
from collections.abc import Sequence

import numpy as np

from runner.data.splitting import Shares
from runner.data.tables.cells import Numbers
from runner.data.tables.columns import Spelling
from runner.data.tables.dates import is_dates, read_dates
from runner.data.tables.sheet import Sheet, is_filled
from runner.errors import ConfigError

log = logging.getLogger(__name__)


def group_names(sheet: Sheet, name: str, rows: np.ndarray | None = None, required: bool = True) -> np.ndarray | None:
    """The text of each of `rows` in the column `name`. A file that is not split need not have it."""
    if not required:
        name = name if name in sheet.columns else {n.casefold(): n for n in sheet.columns}.get(name.casefold(), "")
        if not name:
            return None
    rows = np.arange(len(sheet.rows)) if rows is None else rows
    empty = rows[~is_filled(sheet.columns[name]).to_numpy()[rows]]
    if required:
        _refuse_empty(sheet, name, empty)
    return None if len(empty) else sheet.text(name).gather(rows).to_numpy()


def group_numbers(sheet: Sheet, name: str, rows: np.ndarray) -> np.ndarray:
    """Numbers in the order of `group_names`, which are much faster to sort."""
    return sheet.text(name).rank("dense").to_numpy()[rows]


def refuse_unused_time(split: str, val_path: str | None, test_share: float) -> None:
    if val_path and not test_share and split == "train":
        raise ConfigError("data.split_by would be ignored: data.val_path is the validation set. Leave one out.")


def _refuse_empty(sheet: Sheet, name: str, empty: np.ndarray) -> None:
    if len(empty):
        raise ConfigError(f"{sheet.where(empty[0], name)}: data.split_by needs a value. Fill it in, or remove the row.")


class RowSplit(Shares):
    def choose(
        self, sheet: Sheet, rows: np.ndarray, by: Sequence[str], time: Spelling | None, labels: np.ndarray | None
    ) -> np.ndarray:
        """The positions in `rows` of this split. `by` has the column to split by, if any, and `time` how to read it."""
        if time:
            return self._by_time(sheet, by[0], rows, time)
        if by:
            return self.by_group(group_numbers(sheet, by[0], rows), f'data.split_by: "{by[0]}"', labels)
        return self.at_random(len(rows), labels)

    def _by_time(self, sheet: Sheet, name: str, rows: np.ndarray, spelling: Spelling) -> np.ndarray:
        """Rows with the same time in the column `name` stay together."""
        if is_dates(sheet.columns[name], spelling.missing):
            keys = read_dates(sheet, name, spelling.dates, spelling.missing)[0][rows]
        else:
            keys = Numbers(sheet, [name], spelling.mark, spelling.missing)[name][rows]
        _refuse_empty(sheet, name, rows[np.isnan(keys)])
        _, moments, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        self.require_enough(len(sizes), f'data.split_by: "{name}"')
        chosen = np.flatnonzero(np.isin(moments, self._in_time(sizes)))
        if len(chosen):
            first, last = sheet.text(name).gather(rows[chosen[[keys[chosen].argmin(), keys[chosen].argmax()]]])
            log.info(f'data.split_by: {self.split} has {len(chosen)} rows, with "{name}" from {first} to {last}.')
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
