"""Splitting one collection: into training and validation by the seed, or into folds; by sample or by group."""

from dataclasses import dataclass, replace

import numpy as np

from runner.errors import ConfigError
from runner.system.seeding import Stream, derive, permutation

# Keys that no seed changes, so that runs of any seed are scored on the same samples. Stored runs depend on them.
_FOLDS, _TEST = derive(0, Stream.SPLIT, 0, 1), derive(0, Stream.SPLIT, 0, 2)


def split_indices(size: int, val_share: float, seed: int, split: str, stratum: int = 0) -> np.ndarray:
    """The rising indices of one side, or of "all". Each side gets at least one item, if there are two."""
    if split == "all":
        return np.arange(size)
    held_out = min(max(round(size * val_share), 1), size - 1) if val_share else 0
    order = permutation(size, derive(seed, Stream.SPLIT, stratum))
    return np.sort(order[:held_out] if split == "val" else order[held_out:])


def cut_off_test(size: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The rising indices of the rest, and of the test set."""
    count = min(max(round(size * share), 1), size - 1)
    order = permutation(size, _TEST)
    return np.sort(order[count:]), np.sort(order[:count])


def fold_indices(size: int, folds: int, fold: int, split: str, labels: np.ndarray | None = None) -> np.ndarray:
    """The rising indices of the fold ("val") or of the rest. Folds differ by one at most, in all and in each class."""
    if size < folds:
        raise ConfigError(f"data.folds: {folds} is more than the {size} training samples. Lower it.")
    order = permutation(size, _FOLDS)
    if labels is not None:
        order = order[np.argsort(labels[order], kind="stable")]
    return np.sort(order[(np.arange(size) % folds == fold) == (split == "val")])


@dataclass(frozen=True)
class Shares:
    """Which samples a split has. Both shares are of the whole. The test set is taken first, and is in no fold."""

    split: str
    val_share: float = 0
    test_share: float = 0
    seed: int = 0
    folds: int | None = None
    fold: int = 0

    def __post_init__(self) -> None:
        if not self.folds and self.val_share + self.test_share >= 1:
            raise ConfigError("data.val_share and data.test_share leave no rows to train on. Lower one.")

    def at_random(self, size: int, labels: np.ndarray | None = None) -> np.ndarray:
        rest, test = self._rest_and_test(size)
        if self.split == "test":
            return test
        if self.folds:
            strata = None if labels is None else labels[rest]
            return rest[fold_indices(len(rest), self.folds, self.fold, self.split, strata)]
        return rest[split_indices(len(rest), self.val_share * (size / len(rest)), self.seed, self.split)]

    def by_group(self, groups: np.ndarray, what: str, labels: np.ndarray | None = None) -> np.ndarray:
        """The rising indices of this split's samples. The shares count groups. `what` names them in an error.

        With one class for each sample in `labels`, the classes are spread as evenly as the groups allow.
        """
        names, numbers = np.unique(groups, return_inverse=True)
        self.require_enough(len(names), what)
        if labels is None or labels.ndim > 1 or self.split == "test" or not (self.folds or self.val_share):
            chosen = self.at_random(len(names))
        else:
            rest = self._rest_and_test(len(names))[0]
            inside = np.isin(numbers, rest)
            counts = _ClassCounts(np.searchsorted(rest, numbers[inside]), labels[inside])
            if self.folds:
                is_held = counts.folds(self.folds) == self.fold
            else:
                is_held = counts.held_out(self.val_share * (len(names) / len(rest)), self.seed)
            chosen = rest[is_held == (self.split == "val")]
        if not len(chosen):
            raise ConfigError(f"{what} has {len(names)} groups, and none is left for data.{self.split}.")
        return np.flatnonzero(np.isin(numbers, chosen))

    def require_enough(self, count: int, what: str) -> None:
        if count < (needed := (self.folds or 1 + bool(self.val_share)) + bool(self.test_share)):
            raise ConfigError(f"{what} has {count} different values, and the splits need {needed}.")

    def among_folds(self, chosen: np.ndarray, size: int, groups: np.ndarray | None) -> np.ndarray:
        """Where this split's `chosen` samples are in the set that the folds are cut from, which has no test sample."""
        if not self.test_share:
            return chosen
        test = replace(self, split="test")
        return chosen - np.searchsorted(test.at_random(size) if groups is None else test.by_group(groups, ""), chosen)

    def _rest_and_test(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        return cut_off_test(size, self.test_share) if self.test_share else (np.arange(size), np.arange(0))


class _ClassCounts:
    """How many samples of each class each group has. All is in whole numbers, so every machine splits alike."""

    def __init__(self, groups: np.ndarray, labels: np.ndarray) -> None:
        _, classes, self.totals = np.unique(labels, return_inverse=True, return_counts=True)
        pairs, self.counts = np.unique(groups * len(self.totals) + classes, return_counts=True)
        self.groups, self.classes = np.divmod(pairs, len(self.totals))
        self.sizes = np.bincount(groups)
        self.edges = np.searchsorted(self.groups, np.arange(len(self.sizes) + 1))

    def folds(self, count: int) -> np.ndarray:
        """Each group's fold. The largest go first, each to the fold that has the least share of its classes."""
        if len(self.sizes) < count:
            raise ConfigError(f"data.folds: {count} is more than the {len(self.sizes)} training groups. Lower it.")
        order = permutation(len(self.sizes), _FOLDS)
        weights = self.counts * (2**30 // self.totals[self.classes] + 1)
        held, filled = np.zeros((len(self.totals), count), np.int64), np.zeros(count, np.int64)
        chosen = np.empty(len(order), np.int64)
        for group in order[np.argsort(-self.sizes[order], kind="stable")].tolist():
            own = slice(self.edges[group], self.edges[group + 1])
            fold = chosen[group] = np.lexsort((filled, weights[own] @ held[self.classes[own]]))[0]
            held[self.classes[own], fold] += self.counts[own]
            filled[fold] += self.sizes[group]
        return chosen

    def held_out(self, share: float, seed: int) -> np.ndarray:
        """Whether each group is validated on. They are sorted by their rarest class, and taken at even distances."""
        size = len(self.sizes)
        count = min(max(round(size * share), 1), size - 1)
        kinds = self.classes[np.lexsort((self.totals[self.classes], self.groups))[self.edges[:-1]]]
        order = permutation(size, derive(seed, Stream.SPLIT, 0))
        order = order[np.argsort(kinds[order], kind="stable")]
        is_only = np.bincount(self.classes)[kinds[order]] == 1  # Without that group, training would lack a class.
        if size - is_only.sum() > count:
            order = order[~is_only]
        return np.isin(np.arange(size), order[(2 * np.arange(count) + 1) * len(order) // (2 * count)])
