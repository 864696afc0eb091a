"""Reading a batch's items as if each were seeded on its own, with only the seeding that a data set needs.

Seeding three generators takes longer than reading a cheap item. The first batch shows which of them a data set draws
from. The others are only watched from then on, and a batch that does draw from one is read again.
"""

import logging
import random
from collections.abc import Callable, Mapping, MutableSequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset

from runner.system.seeding import own_generators, reseed, seed_numpy

log = logging.getLogger(__name__)
NO_SAMPLE, WHOLE_BATCH = -1, -2  # what is being read, in place of a sample's index
_FEWEST = 4  # In a batch of fewer samples, it is faster to seed every generator.


class _Generator(NamedTuple):
    seed: Callable[[int], object]
    draw: Callable[[], float]

    def has_moved(self, key: int) -> bool:
        """Whether it was drawn from since it was seeded with `key`. This draws too, which is the fastest test."""
        found = self.draw()
        self.seed(key)
        return found != self.draw()


_TORCH = "torch"
_GLOBALS = {
    _TORCH: _Generator(torch.default_generator.manual_seed, lambda: float(torch.rand((), dtype=torch.float64))),
    "numpy": _Generator(seed_numpy, np.random.random),
    "random": _Generator(random.seed, random.random),
}


class ItemReader:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.drawn: set[str] | None = None  # the generators that the data set uses; None: not known yet
        self.at_once: bool | None = None  # whether `__getitems__` gives the same items
        self._first_draws: dict[str, float] = {}

    def __call__(self, indices: list[int], keys: list[int], reading: MutableSequence[int]) -> list[Any]:
        """The generators are left as the last item leaves them, since a collate function may draw."""
        if self.drawn is None or len(indices) < _FEWEST:
            items = self._read_fully_seeded(indices, keys, reading)
        elif self.at_once is None:
            items = self._read_both_ways(indices, keys, reading)
        else:
            items = self._read_fast(indices, keys, reading)
        reading[0] = NO_SAMPLE
        return items

    def _read_fully_seeded(self, indices: list[int], keys: list[int], reading: MutableSequence[int]) -> list[Any]:
        items: list[Any] = []
        drawn, learns = set(), len(indices) >= _FEWEST
        for index, key in zip(indices, keys, strict=True):
            reseed(key)
            reading[0] = index
            items.append(self.dataset[index])
            if learns and len(items) < len(indices):
                drawn |= {name for name, generator in _GLOBALS.items() if generator.has_moved(key)}
        if learns:
            self.drawn = drawn
            self.at_once = False if drawn or not _reads_batches(self.dataset) or own_generators(self.dataset) else None
        return items

    def _read_both_ways(self, indices: list[int], keys: list[int], reading: MutableSequence[int]) -> list[Any]:
        """A `__getitems__` may collate, or belong to a base class whose `__getitem__` was replaced."""
        reading[0] = WHOLE_BATCH
        try:
            together = self.dataset.__getitems__(list(indices))
        except Exception:  # If the data is at fault, reading it item by item says so.
            together = None
        items = self._read_fully_seeded(indices, keys, reading)
        self.at_once = not self.drawn and _same(together, items)
        if not self.at_once and together is not None and _same(items, items):  # or they cannot be compared
            _say_unused(type(self.dataset).__name__)
        return items

    def _read_fast(self, indices: list[int], keys: list[int], reading: MutableSequence[int]) -> list[Any]:
        assert self.drawn is not None
        # Item by item, torch's is always seeded: that is cheap, and `torch.initial_seed()` reads it without a draw.
        needs_all = bool(self.drawn - {_TORCH})
        watched = {name: each for name, each in _GLOBALS.items() if self.at_once or not (needs_all or name == _TORCH)}
        for name, generator in watched.items():
            if name not in self._first_draws:
                generator.seed(0)
                self._first_draws[name] = generator.draw()
            generator.seed(0)
        items = []
        if self.at_once:
            reading[0] = WHOLE_BATCH
            items = self.dataset.__getitems__(list(indices))
        else:
            seed, append, dataset = reseed if needs_all else _GLOBALS[_TORCH].seed, items.append, self.dataset
            for index, key in zip(indices, keys, strict=True):
                seed(key)
                reading[0] = index
                append(dataset[index])
        if moved := {name for name, generator in watched.items() if generator.draw() != self._first_draws[name]}:
            self.drawn, self.at_once = self.drawn | moved, False
            return self._read_fast(indices, keys, reading)
        for generator in watched.values():
            generator.seed(keys[-1])
        return items


@cache  # so that it is said once
def _say_unused(name: str) -> None:
    log.warning(f"{name}.__getitems__ gives other items than __getitem__, so only __getitem__ is used.")


def _reads_batches(dataset: object) -> bool:
    """Looks at the class, because a wrapper's `__getattr__` would return the method of the data set inside it."""
    method = getattr(type(dataset), "__getitems__", None)
    if isinstance(dataset, Subset) and method is Subset.__getitems__:
        return _reads_batches(dataset.dataset)
    return method is not None


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Mapping):
        return _same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, torch.Tensor):
        return one.dtype == other.dtype and not one.is_sparse and torch.equal(one, other)
    if isinstance(one, np.ndarray | np.generic):
        return one.dtype == other.dtype and np.array_equal(one, other)
    return isinstance(one, int | float | str | bytes | None) and one == other
