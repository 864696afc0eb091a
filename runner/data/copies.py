"""Finding equal files and equal rows of numbers, with little reading."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from runner.data.digests import file_digest

Pairs = list[tuple[int, int]]  # the index of each held-out copy, with that of the first equal training sample
_GLANCE = 1024  # bytes
_MIDDLE = 32  # numbers
_AT_ONCE = 2**22  # numbers


def equal_keys(held: Mapping[int, Hashable], train: Mapping[int, Hashable]) -> Pairs:
    first = {key: index for index, key in reversed(list(train.items()))}
    return [(index, first[key]) for index, key in held.items() if key in first]


class Files:
    """The training files. Each test is made once, and only of files that the cheaper tests could not tell apart."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self._found: tuple[dict[int, Hashable], ...] = ({}, {}, {})

    def copies_in(self, other: "Files") -> Pairs:
        held: Iterable[int] = range(len(other.paths))
        own: Iterable[int] = range(len(self.paths))
        for test in range(len(self._found)):
            theirs, ours = other._keys(test, held), self._keys(test, own)
            shared = (set(theirs.values()) & set(ours.values())) - {None}
            held, own = ([index for index, key in keys.items() if key in shared] for keys in (theirs, ours))
        return equal_keys({index: theirs[index] for index in held}, ours)

    def _keys(self, test: int, indices: Iterable[int]) -> dict[int, Hashable]:
        """None for a file that cannot be read. That is reported where the file is needed."""
        tests: tuple[Callable[[int], Hashable], ...] = (self._size, self._middle, self._content)
        found, keys = self._found[test], {}
        for index in indices:
            if index not in found:
                try:
                    found[index] = tests[test](index)
                except OSError:
                    found[index] = None
            keys[index] = found[index]
        return keys

    def _size(self, index: int) -> int:
        return os.stat(self.paths[index]).st_size

    def _middle(self, index: int) -> int:
        size = self._found[0][index]
        assert isinstance(size, int)
        file = os.open(self.paths[index], os.O_RDONLY)  # `open` takes twice the system calls.
        try:
            return hash((size, os.pread(file, _GLANCE, max(size - _GLANCE, 0) // 2)))
        finally:
            os.close(file)

    def _content(self, index: int) -> str:
        return file_digest(Path(self.paths[index]))


def row_hashes(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """A number for each row of these arrays, taken side by side. Equal rows have equal ones."""
    random, total = np.random.default_rng(0), np.zeros(len(arrays[0]), np.uint64)
    for words in map(_words, arrays):
        total += np.einsum(
            "ij,j->i", words, random.integers(2**64, size=words.shape[1], dtype=np.uint64) | np.uint64(1)
        )
    return total


def equal_rows(held: Sequence[np.ndarray], train: Sequence[np.ndarray], train_hashes: np.ndarray) -> Pairs:
    if [(a.shape[1:], a.dtype) for a in held] != [(a.shape[1:], a.dtype) for a in train]:
        return []
    _, firsts = np.unique(train_hashes, return_index=True)
    hashes = row_hashes(held)
    nearest = firsts[np.searchsorted(train_hashes[firsts], hashes).clip(max=len(firsts) - 1)]
    found = np.flatnonzero(train_hashes[nearest] == hashes)
    for theirs, ours in zip(map(_words, held), map(_words, train), strict=True):
        parts = np.array_split(found, len(found) * ours.shape[1] // _AT_ONCE + 1)
        found = np.concatenate([part[(theirs[part] == ours[nearest[part]]).all(1)] for part in parts])
    return list(zip(found.tolist(), nearest[found].tolist(), strict=True))


def alike_in_the_middle(held: np.ndarray, train: np.ndarray) -> np.ndarray | None:
    """The training rows whose middle is that of a held-out row. Only they can have copies, and wide rows are slow to
    hash whole. None if that narrows the search too little.
    """
    if (held.shape[1:], held.dtype) != (train.shape[1:], train.dtype) or (width := train[0].size) < 4 * _MIDDLE:
        return None
    middle = slice((width - _MIDDLE) // 2, (width + _MIDDLE) // 2)
    theirs, ours = (row_hashes([array.reshape(len(array), width)[:, middle]]) for array in (held, train))
    found = np.flatnonzero(np.isin(ours, theirs))
    return found if len(found) < len(train) / 4 else None


def _words(array: np.ndarray) -> np.ndarray:
    """Each row's bits, as unsigned numbers."""
    rows = np.ascontiguousarray(array).reshape(len(array), array[0].size)
    return rows.view(f"u{min(array.itemsize, 4)}")
