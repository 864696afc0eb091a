"""Splitting one collection: into training and validation by the seed, or into folds."""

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
