"""The order that a sampler decides."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from runner.errors import ConfigError
from runner.loader.order import Order, Span
from runner.loader.seeded import Seeded


@dataclass
class Epoch:
    indices: np.ndarray
    bounds: list[int]  # where each batch begins, and where the last ends
    is_batched: bool  # by the sampler itself

    @property
    def steps(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def earlier(self) -> np.ndarray:
        """For each draw, how often its sample has been drawn before."""
        by_sample = np.argsort(self.indices, kind="stable")
        ordered = self.indices[by_sample]
        earlier = np.empty_like(ordered)
        earlier[by_sample] = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
        return earlier


class Epochs:
    """A sampler's epochs, checked and cut into batches. All have as many steps as the first."""

    def __init__(self, draw: Seeded, batch_size: int, drop_last: bool, start: int = 0, ramped: bool = False) -> None:
        """`start` is the number of the first. A live set has new `Epochs` for each of its epochs.

        `ramped`: a ramp cuts the batches, so an epoch keeps all its draws, and must have as many as the first.
        """
        self.draw, self.batch_size, self.drop_last, self.ramped = draw, batch_size, drop_last, ramped
        self.first = self._cut(start)
        self._latest, self.start = (start, self.first), start

    def __getitem__(self, number: int) -> Epoch:
        if number == self.start:
            return self.first
        if number != self._latest[0]:
            epoch = self._cut(number)
            if self.ramped and len(epoch.indices) != len(self.first.indices):
                raise ConfigError(
                    f"sampler: {self.draw.name} draws {len(self.first.indices)} samples in epoch 0 and "
                    f"{len(epoch.indices)} in epoch {number}. A run that changes its batch size needs the same number "
                    "in every epoch."
                )
            if epoch.steps != self.first.steps:
                raise ConfigError(
                    f"sampler: {self.draw.name} gives {self.first.steps} batches in epoch 0 and {epoch.steps} in epoch "
                    f"{number}. Schedules and resume find the epoch from the step, so all epochs need the same "
                    "number. Have it stop after a fixed number of batches."
                )
            self._latest = number, epoch
        return self._latest[1]

    def _cut(self, number: int) -> Epoch:
        drawn = self.draw(number)
        if not drawn:
            raise ConfigError(
                f"sampler: {self.draw.name} gives nothing in epoch {number}. "
                "If it drops short batches, lower the batch size or turn drop_last off."
            )
        if np.asarray(drawn[0], dtype=object).ndim:
            batches = [self._indices(batch, number) for batch in drawn]
            return Epoch(np.concatenate(batches), [0, *np.cumsum(list(map(len, batches))).tolist()], True)
        end = len(drawn) - (len(drawn) % self.batch_size if self.drop_last else 0)
        if end == 0:
            raise ConfigError(
                f"loader.batch_size: {self.batch_size} is more than the {len(drawn)} samples that the sampler draws, "
                "so loader.drop_last leaves no batch. Lower it, or set loader.drop_last=false."
            )
        indices = self._indices(drawn, number)
        return Epoch(indices if self.ramped else indices[:end], [*range(0, end, self.batch_size), end], False)

    def _indices(self, drawn: Any, number: int) -> np.ndarray:
        where, size = f"sampler: in epoch {number}, {self.draw.name} gives", self.draw.size
        try:
            indices = np.asarray(drawn)
        except ValueError:  # Their shapes differ.
            indices = np.empty(0)
        if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
            raise ConfigError(f"{where} {str(drawn)[:60]}. It must give whole numbers, or non-empty lists of them.")
        if len(outside := indices[(indices < 0) | (indices >= size)]):
            raise ConfigError(f"{where} the index {outside[0]}, and those of data.train go from 0 to {size - 1}.")
        return indices.astype(np.int64)


@dataclass(frozen=True, kw_only=True)
class SampledOrder(Order):
    """`size` is the data set's, and `batch_size` the commonest in the first epoch."""

    epochs: Epochs

    @property
    def steps_per_epoch(self) -> int:
        return self.epochs.first.steps

    @property
    def fixed_batch_size(self) -> int | None:
        others = np.count_nonzero(np.diff(self.epochs.first.bounds) != self.batch_size)
        return self.batch_size if others <= 1 else None

    def describe(self) -> str:
        sizes = np.diff(self.epochs.first.bounds)
        batches = self.describe_batches() if self.fixed_batch_size else f"{sizes.min()} to {sizes.max()}"
        return f"{sizes.sum():,} draws by {self.epochs.draw.name} from {self.size:,} samples in batches of {batches}"

    def epoch(self, epoch: int) -> np.ndarray:
        return self.epochs[epoch].indices

    def draws(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        drawn = self.epochs[epoch]
        return drawn.indices, drawn.indices + drawn.earlier * self.size

    def locate(self, step: int) -> tuple[int, int, int, tuple[Span, ...]]:
        if self.ramp:
            return super().locate(step)
        epoch, position = divmod(step, self.steps_per_epoch)
        start, stop = self.epochs[epoch].bounds[position : position + 2]
        return epoch, start, stop - start, self.spans(stop - start)
