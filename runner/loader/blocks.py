"""A shuffle that reads mostly in order, and whose memory does not grow with the number of samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runner.loader.order import Order
from runner.system.seeding import Stream, derive, permutation


class BlockShuffle:
    """A permutation of `range(sum(sizes))`: the blocks are permuted, then the samples of each `window` blocks."""

    def __init__(self, sizes: Sequence[int] | np.ndarray, key: int, window: int) -> None:
        counts = np.asarray(sizes, dtype=np.int64)
        blocks = permutation(len(counts), derive(key, 0))
        self.key, self.window = key, window
        self._firsts, self._sizes = (counts.cumsum() - counts)[blocks], counts[blocks]
        # The position at which each window begins, and that at which the last ends.
        self._bounds = np.append((self._sizes.cumsum() - self._sizes)[::window], counts.sum())
        self._latest = -1, counts[:0]

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, positions: slice) -> np.ndarray:
        start, stop, step = positions.indices(len(self))
        if step != 1:
            raise ValueError("A BlockShuffle is read by slices without a step.")
        pieces = [self._sizes[:0]]
        while start < stop:
            number = int(self._bounds.searchsorted(start, "right")) - 1
            first = self._bounds[number]
            pieces.append(self._shuffled(number)[start - first : stop - first])
            start += len(pieces[-1])
        return np.concatenate(pieces)

    def _shuffled(self, number: int) -> np.ndarray:
        latest = self._latest
        if latest[0] != number:
            blocks = slice(number * self.window, (number + 1) * self.window)
            sizes = self._sizes[blocks]
            indices = np.arange(sizes.sum()) + np.repeat(self._firsts[blocks] - (sizes.cumsum() - sizes), sizes)
            latest = self._latest = number, indices[permutation(len(indices), derive(self.key, 1, number))]
        return latest[1]


@dataclass(frozen=True, kw_only=True, eq=False)
class BlockOrder(Order):
    """Each epoch is a `BlockShuffle`."""

    sizes: np.ndarray
    window: int

    def describe(self) -> str:
        if len(self.sizes) <= self.window:
            return super().describe()
        return f"{super().describe()}, shuffled within {self.window} of {len(self.sizes):,} blocks at a time"

    def epoch(self, epoch: int) -> np.ndarray:
        return self._shuffle(epoch)[:]

    def drawn(self, epoch: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        indices = self.kept(epoch, self._shuffle)[start:stop]
        return indices, indices

    def _shuffle(self, epoch: int) -> BlockShuffle:
        return BlockShuffle(self.sizes, derive(self.seed, Stream.ORDER, epoch), self.window)
