"""Seeding the generators that a dataset or a collate object holds, as the global ones are seeded."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar
from zlib import crc32

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from runner.system.seeding import generator_state, mix, own_generators, seed_generator, set_generator_state

T = TypeVar("T")
States = dict[str, object]
_INCREMENT = 0x5851F42D4C957F2D14057B7EF767814F  # PCG's default


class Held:
    """The generators of one object. Each one's seed follows from a key, the split, and where the object keeps it.

    The split counts because a training and a validation set may differ in nothing but the seeds that they were given.
    """

    def __init__(self, holder: object, split: str) -> None:
        self.generators = own_generators(holder)
        self._salted = [(crc32(ascii((split, path)).encode()), each) for path, each in self.generators.items()]

    def seed(self, key: int) -> None:
        for salt, generator in self._salted:
            seed = mix(key, salt)
            if isinstance(generator, np.random.Generator) and type(bits := generator.bit_generator) is np.random.PCG64:
                # Several times as fast as NumPy's own seeding, and albumentations has one in every transform.
                state: Any = {"state": seed << 64 | mix(seed, 0), "inc": _INCREMENT}
                bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
            else:
                seed_generator(generator, seed)

    def states(self) -> States:
        return {path: generator_state(generator) for path, generator in self.generators.items()}

    def restore(self, states: States) -> None:
        for path, generator in self.generators.items():
            if path in states:
                set_generator_state(generator, states[path])


class OwnSeeds:
    """The generators of a dataset or a collate object. It is true if there are any.

    An item seeds only the part of a `ConcatDataset` that it comes from, since there may be thousands.
    """

    def __init__(self, holder: object, split: str) -> None:
        self.holder, self.split = holder, split
        self._epoch: int | None = None
        self._held: dict[int, Held] = {}  # by the id of each part that has generators
        self._unread: set[int] = set()  # the parts that this epoch has not read from
        self._before: dict[Held, States] = {}

    def __reduce__(self) -> tuple[type, tuple[object, str]]:
        return OwnSeeds, (self.holder, self.split)  # A spawned worker searches its own copy.

    def __bool__(self) -> bool:
        return bool(self._held)

    def seed(self, key: int, index: int = 0) -> None:
        if held := self._held.get(id(_part_at(self.holder, index))):
            if held not in self._before:
                self._before[held] = held.states()
            held.seed(key)

    def during(self, work: Callable[[], T], epoch: int, indices: Sequence[int] = (0,)) -> T:
        """Do `work`, which calls `seed` for `indices`. Then put the generators back: the task may hold them too."""
        if epoch != self._epoch:  # A callback may have replaced a transform.
            parts = {id(part): part for part in _parts(self.holder)}
            self._epoch, self._held, self._unread = epoch, {}, set(parts)
            for part in parts.values():
                self._search(part)
        try:
            result = work()
            return work() if self._unread and self._has_made_more(indices) else result
        finally:
            while self._before:
                Held.restore(*self._before.popitem())

    def _has_made_more(self, indices: Sequence[int]) -> bool:
        """A generator may be made when it is first needed."""
        parts = {id(part): part for part in (_part_at(self.holder, index) for index in indices)}
        found = [self._search(part) for key, part in parts.items() if key in self._unread]
        self._unread.difference_update(parts)
        return any(found)

    def _search(self, part: object) -> bool:
        """Whether it finds a generator in a new place."""
        known, held = self._held.get(id(part)), Held(part, self.split)
        if held.generators:
            self._held[id(part)] = held
        return bool(held.generators.keys() - (known.generators if known else ()))


def _reads_as(dataset: object, kind: type[Any]) -> bool:
    return getattr(type(dataset), "__getitem__", None) is kind.__getitem__


def _parts(dataset: Any) -> Iterator[object]:
    if _reads_as(dataset, Subset):
        yield from _parts(dataset.dataset)
    elif _reads_as(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _parts(part)
    else:
        yield dataset


def _part_at(dataset: Any, index: int) -> object:
    if _reads_as(dataset, Subset):
        return _part_at(dataset.dataset, int(dataset.indices[index]))
    if _reads_as(dataset, ConcatDataset):
        index %= len(dataset)
        number = bisect_right(dataset.cumulative_sizes, index)
        return _part_at(dataset.datasets[number], index - (dataset.cumulative_sizes[number - 1] if number else 0))
    return dataset


def _rebuilt(device: torch.device, state: np.ndarray) -> torch.Generator:
    return torch.Generator(device).set_state(torch.from_numpy(state))


# torch would send the state as a tensor in shared memory, which is gone before a spawned worker has started.
ForkingPickler.register(
    torch.Generator, lambda generator: (_rebuilt, (generator.device, generator.get_state().numpy()))
)
