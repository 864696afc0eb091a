"""Splitting one collection into training and validation by the seed."""

import numpy as np

from runner.seeding import Stream, derive, permutation


def split_indices(size: int, val_share: float, seed: int, split: str, stratum: int = 0) -> np.ndarray:
    """The rising indices of one side, or of "all". Each side gets at least one item, if there are two."""
    if split == "all":
        return np.arange(size)
    held_out = min(max(round(size * val_share), 1), size - 1) if val_share else 0
    order = permutation(size, derive(seed, Stream.SPLIT, stratum))
    return np.sort(order[:held_out] if split == "val" else order[held_out:])
