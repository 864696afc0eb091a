"""Reading a batch's items as if each were seeded on its own, with only the seeding that a data set needs.

Seeding three generators takes longer than reading a cheap item. The first batch shows which of them a data set draws
from. The others are only watched from then on, and a batch that does draw from one is read again.
"""

import logging
import random
from collections.abc import Callable, Mapping, MutableSequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset

from runner.loader.own_seeds import OwnSeeds
from runner.system.seeding import mix, own_generators, reseed, seed_numpy

log = logging.getLogger(__name__)
NO_SAMPLE, WHOLE_BATCH = -1, -2  # what is being read, in place of a sample's index
Seed = Callable[[int], object]
_FEWEST = 4  # In a batch of fewer samples, it is faster to seed every generator.


class _Generator(NamedTuple):
    seed: Seed
    draw: Callable[[], float]

    def has_moved(self, key: int) -> bool:
        """Whether it was drawn from since it was seeded with `key`. This draws too, which is the fastest test."""
        found = self.draw()
        self.seed(key)
        return found != self.draw()


class Keys(NamedTuple):
    """The seeds of a batch's samples. A dataset that draws nothing needs only the last."""

    epoch: int  # the epoch's key
    numbers: np.ndarray
    last: int

    def each(self) -> list[int]:
        return mix(self.epoch, self.numbers.astype(np.uint64)).tolist()


def _torch_draw(generator: torch.Generator | None = None) -> float:
    """Into a tensor that is kept, which is several times as fast as `torch.rand`."""
    _DRAWN.random_(generator=generator)
    return _DRAWN_VALUE.item()


_DRAWN = torch.empty((), dtype=torch.int64, device="cpu")
_DRAWN_VALUE = _DRAWN.numpy()
_TORCH = "torch"
_GLOBALS = {
    _TORCH: _Generator(torch.default_generator.manual_seed, _torch_draw),
    "numpy": _Generator(seed_numpy, np.random.random),
    "random": _Generator(random.seed, random.random),
}


_seed_own, _GENERATOR_MEMBERS = torch.Generator.manual_seed, frozenset(vars(torch.Generator))


class _TorchWatch(torch.Generator):
    """While entered, it stands for torch's default generator in Python, where a seed can be read without a draw.

    `torch.initial_seed()` and `torch.get_rng_state()` do that.
    """

    def __init__(self) -> None:
        self.was_used, self._real, self._first = False, torch.default_generator, _torch_draw(_seed_own(self, 0))

    def __enter__(self) -> None:
        self.was_used = False
        _seed_own(self, 0)
        torch.default_generator = torch.random.default_generator = self

    def __exit__(self, *_: object) -> None:
        torch.default_generator = torch.random.default_generator = self._real
        if _torch_draw(self) != self._first:  # It was given to a function as `generator=`.
            self.was_used = True

    def __getattribute__(self, name: str) -> Any:
        if name not in _GENERATOR_MEMBERS:
            return object.__getattribute__(self, name)
        self.was_used = True
        return getattr(self._real, name)


_WATCH = _TorchWatch()


class ItemReader:
    def __init__(self, dataset: Any, own: OwnSeeds | None = None) -> None:
        """`own` seeds the generators that the dataset holds. Without it they are left alone."""
        self.dataset, self.own = dataset, own
        self.seeds_torch = False  # for each item, even if the dataset does not draw from it
        self.drawn: set[str] | None = None  # the generators that the data set uses; None: not known yet
        self.at_once: bool | None = None  # whether `__getitems__` gives the same items
        self._first_draws: dict[str, float] = {}

    def __call__(self, indices: list[int], keys: Keys, reading: MutableSequence[int], epoch: int = 0) -> list[Any]:
        """The global generators are left as the last item leaves them, since a collate function may draw."""
        if self.own is None:
            return self._read(indices, keys, reading)
        return self.own.during(partial(self._read, indices, keys, reading), epoch, indices)

    def _read(self, indices: list[int], keys: Keys, reading: MutableSequence[int]) -> list[Any]:
        if self.own:
            self.at_once = False
        if self.drawn is None or len(indices) < _FEWEST:
            items = self._read_fully_seeded(indices, keys, reading)
        elif self.at_once is None:
            items = self._read_both_ways(indices, keys, reading)
        else:
            items = self._read_fast(indices, keys, reading)
        reading[0] = NO_SAMPLE
        return items

    def _read_fully_seeded(self, indices: list[int], keys: Keys, reading: MutableSequence[int]) -> list[Any]:
        items: list[Any] = []
        drawn, learns = set(), len(indices) >= _FEWEST
        for index, key in zip(indices, keys.each(), strict=True):
            reseed(key)
            if self.own:
                self.own.seed(key, index)
            reading[0] = index
            items.append(self.dataset[index])
            if learns and len(items) < len(indices):
                drawn |= {name for name, generator in _GLOBALS.items() if generator.has_moved(key)}
        if learns:
            self.drawn = drawn
            is_batched = not drawn and _reads_batches(self.dataset)
            self.at_once = None if is_batched and not own_generators(self.dataset, shallow=True) else False
            # Reading a batch again would change the draws of generators that are left alone.
            self.seeds_torch = self.own is None and bool(own_generators(self.dataset))
        return items

    def _read_both_ways(self, indices: list[int], keys: Keys, reading: MutableSequence[int]) -> list[Any]:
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

    def _read_fast(self, indices: list[int], keys: Keys, reading: MutableSequence[int]) -> list[Any]:
        assert self.drawn is not None
        needs_all = bool(self.drawn - {_TORCH})
        needs_torch = bool(self.drawn) or (self.seeds_torch and not self.at_once)
        watched = {name: each for name, each in _GLOBALS.items() if not (needs_torch if name == _TORCH else needs_all)}
        for name, generator in watched.items():
            if name not in self._first_draws:
                generator.seed(0)
                self._first_draws[name] = generator.draw()
            generator.seed(0)
        if needs_torch:
            items, moved = self._each(indices, keys, reading, reseed if needs_all else _GLOBALS[_TORCH].seed), set()
        else:
            with _WATCH:
                if self.at_once:
                    reading[0] = WHOLE_BATCH
                items = self.dataset.__getitems__(list(indices)) if self.at_once else self._each(indices, keys, reading)
            moved = {_TORCH} if _WATCH.was_used else set()
        moved |= {name for name, generator in watched.items() if generator.draw() != self._first_draws[name]}
        if moved:
            self.drawn, self.at_once = self.drawn | moved, False
            return self._read_fast(indices, keys, reading)
        for generator in watched.values():
            generator.seed(keys.last)
        return items

    def _each(
        self, indices: list[int], keys: Keys, reading: MutableSequence[int], seed: Seed | None = None
    ) -> list[Any]:
        dataset, own = self.dataset, self.own or None
        if seed is None and own is None:
            return [dataset[index] for index in indices for reading[0] in (index,)]
        items = []
        for index, key in zip(indices, keys.each(), strict=True):
            if seed:
                seed(key)
            if own is not None:
                own.seed(key, index)
            reading[0] = index
            items.append(dataset[index])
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
