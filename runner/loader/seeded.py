"""Any torch sampler as a pure function of the seed and the epoch."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from runner.errors import ConfigError
from runner.system.seeding import Generator, Stream, derive, mix, random_state_kept, reseed, seed_generator


def refuse_distributed(kind: object) -> None:
    if isinstance(kind, type) and issubclass(kind, DistributedSampler):
        raise ConfigError(
            f"sampler: {kind.__name__} gives one rank's share, but a sampler decides the order of all ranks, which "
            "runner then cuts among them. Use sampler=shuffle, or a sampler that knows nothing of ranks."
        )


class Seeded:
    """Each epoch is drawn from a fresh copy of the sampler, so none depends on those that a process drew before."""

    def __init__(self, sampler: Iterable[Any], seed: int, size: int, data: Sequence[object]) -> None:
        """`data` are the data sets, which are not copied."""
        self.sampler, self.seed, self.size, self.data = sampler, seed, size, data
        self.name = type(sampler).__name__

    def __call__(self, epoch: int) -> list[Any]:
        """The epoch's indices, or its batches."""
        return self._draw(*self._copy(), epoch)

    def check(self) -> None:
        """Refuses a sampler whose order depends on anything but the seed and the epoch."""
        sampler, parts = self._copy()
        before = _counters(parts)
        first = self._draw(sampler, parts, 0)
        if not _same(first, self(0)):
            raise ConfigError(
                f"sampler: {self.name} gives two orders for the same seed and epoch, so ranks would disagree and a "
                "resume would differ. Draw from the global generators of torch, NumPy or random, or from one that "
                "it keeps as an attribute."
            )
        counts = _counters(parts) != before
        if not _same(first, self._draw(sampler, parts, 0)) and (counts or _same(first, self(1))):
            raise ConfigError(
                f"sampler: {self.name} remembers its earlier epochs, which a resumed run has not drawn. "
                "Give it set_epoch(epoch), and make its order depend on that."
            )

    def _copy(self) -> tuple[Any, list[Any]]:
        """A copy of the sampler, and a list of all objects that were copied with it."""
        shared = {id(x): x for data in self.data for x in (data, *getattr(data, "__dict__", {}).values())}
        shared.pop(id(self.sampler), None)
        memo = dict(shared)
        try:
            sampler = copy.deepcopy(self.sampler, memo)
        except (TypeError, RuntimeError) as error:
            raise ConfigError(
                f"sampler: each epoch is drawn from a copy, and {self.name} cannot be copied: {error}. "
                "Give an object with __iter__, and keep open files in the data set."
            ) from error
        return sampler, [part for key, part in memo.items() if key not in shared]

    def _draw(self, sampler: Any, parts: list[Any], epoch: int) -> list[Any]:
        key = derive(self.seed, Stream.ORDER, epoch)
        with random_state_kept(torch.device("cpu")):
            reseed(key)
            for number, generator in enumerate(part for part in parts if isinstance(part, Generator)):
                seed_generator(generator, mix(key, number))
            for part in parts:
                refuse_distributed(type(part))
                if hasattr(type(part), "set_epoch"):
                    part.set_epoch(epoch)
            stated = 0
            with suppress(TypeError, NotImplementedError):
                stated = len(sampler)
            limit = 10 * max(self.size, stated) + 100_000
            # A batch sampler may fill the same list again.
            drawn = [list(entry) if isinstance(entry, list) else entry for entry in islice(sampler, limit)]
        if len(drawn) == limit:
            raise ConfigError(
                f"sampler: {self.name} has not ended after {limit:,} draws. Let it end after one epoch, and if "
                "an epoch is that long, say so in its __len__."
            )
        return drawn


def _counters(parts: list[Any]) -> list[float]:
    return [x for part in parts for x in getattr(part, "__dict__", {}).values() if isinstance(x, int | float)]


def _same(one: list[Any], other: list[Any]) -> bool:
    if one and isinstance(one[0], int):
        return one == other
    return len(one) == len(other) and all(map(np.array_equal, one, other))
