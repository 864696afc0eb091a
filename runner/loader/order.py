"""Which samples each rank gets at each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from runner.config.batches import Ramp
from runner.system.seeding import Stream, derive, permutation

T = TypeVar("T")


class Span(NamedTuple):
    """A slice of the epoch's order: one forward pass.

    A rank with no samples of its own still has to take part in the collectives, so it gets a filler:
    a span with one sample and `samples == 0`.
    """

    start: int
    stop: int
    samples: int


@dataclass(frozen=True)
class Order:
    size: int
    batch_size: int
    seed: int = 0
    shuffle: bool = True
    drop_last: bool = False
    rank: int = 0
    ranks: int = 1
    accumulate: int = 1
    slices: int | None = None
    ramp: Ramp | None = field(default=None, kw_only=True)  # With one, `batch_size` is that of step 0.

    @property
    def steps_per_epoch(self) -> int:
        return self.size // self.batch_size if self.drop_last else math.ceil(self.size / self.batch_size)

    @property
    def fixed_batch_size(self) -> int | None:
        """The size of all batches but one in an epoch, if they have the same. With a ramp, the first."""
        return self.batch_size

    def describe_batches(self) -> str:
        """The batch size, or those of the ramp, in words."""
        return self.ramp.describe() if self.ramp else str(self.batch_size)

    def describe(self) -> str:
        return f"{self.size:,} samples in batches of {self.describe_batches()}"

    def epoch(self, epoch: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(self.size)
        return permutation(self.size, derive(self.seed, Stream.ORDER, epoch))

    def draws(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The epoch's indices, and for each the number that seeds it: the index itself, unless it is a repeat."""
        indices = self.epoch(epoch)
        return indices, indices

    def drawn(self, epoch: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """A slice of `draws`. An order that is too long to hold overrides this."""
        if not self.shuffle and type(self) is Order:
            indices = np.arange(start, min(stop, self.size))
            return indices, indices
        indices, seeds = self.kept(epoch, self.draws)
        return indices[start:stop], seeds[start:stop]

    def kept(self, epoch: int, make: Callable[[int], T]) -> T:
        """`make(epoch)`, which is kept until another epoch is asked for. An order has one such `make`."""
        latest = vars(self).get("_latest")
        if latest is None or latest[0] != epoch:
            latest = vars(self)["_latest"] = epoch, make(epoch)
        return latest[1]

    def samples(self, step: int) -> list[int]:
        """The indices in a step's global batch."""
        epoch, start, samples, _ = self.locate(step)
        return self.drawn(epoch, start, start + samples)[0].tolist()

    def locate(self, step: int) -> tuple[int, int, int, tuple[Span, ...]]:
        """A step's epoch, the start and size of its global batch in that epoch, and this rank's spans in it."""
        if self.ramp:
            epoch, start, samples = self.ramp.locate(step)
            return epoch, start, samples, self.spans(samples)
        epoch, position = divmod(step, self.steps_per_epoch)
        start = position * self.batch_size
        samples = min(self.batch_size, self.size - start)
        return epoch, start, samples, self.spans(samples)

    def spans(self, samples: int) -> tuple[Span, ...]:
        if self.slices:
            return _slice_spans(samples, self.slices, own_slices(self.slices, self.rank, self.ranks))
        return _spans(samples, self.rank, self.ranks, self.accumulate)


def own_slices(slices: int, rank: int, ranks: int) -> range:
    return range(rank * slices // ranks, (rank + 1) * slices // ranks)


@lru_cache(maxsize=64)
def _slice_spans(samples: int, slices: int, own: range) -> tuple[Span, ...]:
    # Slices need no fillers. In a short batch, the last ones may be missing.
    size, extra = divmod(samples, slices)
    bounds = [(number * size + min(number, extra), size + (number < extra)) for number in own]
    return tuple(Span(start, start + count, count) for start, count in bounds if count)


@lru_cache(maxsize=64)
def _spans(samples: int, rank: int, ranks: int, accumulate: int) -> tuple[Span, ...]:
    # Every rank makes as many passes as the others, and rank 0, whose buffers count, never gets a filler.
    parts = ranks * min(accumulate, math.ceil(samples / ranks))
    size, extra = divmod(samples, parts)
    spans = []
    for part in range(rank, parts, ranks):
        start, count = part * size + min(part, extra), size + (part < extra)
        spans.append(Span(start, start + count, count) if count else Span(0, 1, 0))
    return tuple(spans)
