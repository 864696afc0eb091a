"""Drawing from several sources in exact proportions, as a function of the step."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from runner.config.batches import Ramp
from runner.loader.blocks import BlockShuffle
from runner.loader.order import Order, Span
from runner.protocols import MixedSource
from runner.system.seeding import Stream, derive

# Given `start` and `stop`, an array with a row for each of those steps and a column for each source.
Weights = Callable[[int, int], np.ndarray]
_CHUNK = 1024  # steps
_ONE = 2**32  # Shares are fixed-point numbers with this scale, so that sums are exact on any machine.
_BLOCKS_SHUFFLED = 256


class Mixture:
    """How many samples each source has given before each step.

    The first source takes its share of a batch, the next its share of what is left, and so on. Each carries its
    fraction of a sample over to the next step, so no error builds up.
    """

    def __init__(self, weights: Weights, sources: int, batch_size: int, ramp: Ramp | None = None) -> None:
        self.weights, self.batches = weights, ramp or Ramp({0: batch_size})
        self._starts = [(np.zeros(sources, np.int64), np.full(sources, _ONE // 2))]  # counts and fractions, by chunk
        self._latest = -1, np.empty(0)

    def drawn_before(self, step: int) -> np.ndarray:
        chunk, row = divmod(step, _CHUNK)
        while self._latest[0] != chunk:
            self._count(min(chunk, len(self._starts) - 1))
        return self._latest[1][row]

    def _count(self, chunk: int) -> None:
        weights = self.weights(chunk * _CHUNK, (chunk + 1) * _CHUNK)
        remaining = np.cumsum(weights[:, ::-1], 1)[:, ::-1]
        shares = np.rint(_ONE * weights / np.where(remaining > 0, remaining, 1)).astype(np.int64)
        counts, fractions = self._starts[chunk]
        steps = np.arange(chunk * _CHUNK, (chunk + 1) * _CHUNK)
        left = np.array(self.batches.sizes)[np.searchsorted(self.batches.steps, steps, "right") - 1]
        taken, carried = [], []
        for share, fraction in zip(shares.T, fractions, strict=True):
            sums = np.cumsum(np.concatenate([[fraction], left * share]))
            taken.append(sums // _ONE)
            carried.append(sums[-1] % _ONE)
            left = left - np.diff(taken[-1])
        self._latest = chunk, counts + np.stack(taken, 1)
        if chunk == len(self._starts) - 1:
            self._starts.append((self._latest[1][-1].copy(), np.array(carried)))


@dataclass(frozen=True, kw_only=True)
class MixedOrder(Order):
    """Every batch is full. Each source is read in passes of its own, whatever the epoch."""

    mixture: Mixture
    sources: Sequence[MixedSource | None]  # None: one that the run no longer has
    _passes: dict[str, tuple[int, BlockShuffle]] = field(default_factory=dict)

    def describe(self) -> str:
        return f"batches of {self.describe_batches()}, mixed from {sum(map(bool, self.sources))} source(s)"

    def epoch(self, epoch: int) -> np.ndarray:
        return self.drawn(epoch, 0, self.size)[0]

    def locate(self, step: int) -> tuple[int, int, int, tuple[Span, ...]]:
        """With a ramp, a batch may reach beyond its epoch's end."""
        _, position, samples = self.mixture.batches.locate(step)
        return *divmod(position, self.size), samples, self.spans(samples)

    def drawn(self, epoch: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        batches, begin = self.mixture.batches, epoch * self.size + start
        first, last = batches.step_of(begin), batches.step_of(begin + stop - start - 1)
        runs = [run for step in range(first, last + 1) for run in self._runs(step)]
        indices = np.concatenate(runs)[begin - batches.place(first).before :][: stop - start]
        return indices, indices

    def _runs(self, step: int) -> list[np.ndarray]:
        runs, before = [], self.mixture.drawn_before(step).tolist()
        for source, position, end in zip(self.sources, before, self.mixture.drawn_before(step + 1), strict=True):
            while source and position < end:
                number, start = divmod(position, source.size)
                stop = min(source.size, start + end - position)
                own = self._pass(source, number)[start:stop] if self.shuffle else np.arange(start, stop)
                runs.append(source.first + own)
                position += stop - start
        return runs

    def _pass(self, source: MixedSource, number: int) -> BlockShuffle:
        if self._passes.get(source.name, (None,))[0] != number:
            sizes = np.diff([*range(0, source.size, source.block), source.size])
            key = derive(self.seed, Stream.ORDER, zlib.crc32(source.name.encode()), number)
            self._passes[source.name] = number, BlockShuffle(sizes, key, _BLOCKS_SHUFFLED)
        return self._passes[source.name][1]
