"""A digest of a user's own data set, from a few of its items."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.data.digests import digest, spread
from runner.protocols import Dataset
from runner.system.holdings import attributes, is_closed
from runner.system.seeding import (
    Generator,
    derive,
    generator_state,
    own_generators,
    random_state_kept,
    reseed,
    seed_generator,
    set_generator_state,
)

ITEMS = 8
_MOST_INSIDE = 10_000  # values in one object, which may refer to all the others
_MOST_NUMBERS = 2**22  # of one array in an object
_DEPTH = 16


class Sampled(NamedTuple):
    digest: str
    unsteady: list[str]  # the fields that differ between two readings with the same seeds


def sample_items(dataset: Dataset, deep: bool = True) -> Sampled:
    """Each item is read twice with the same seed. Fields that still differ cannot be seeded, and are left out.

    Without `deep`, it sees neither inside objects nor deeply nested generators, as in some stored runs.
    """
    with random_state_kept(torch.device("cpu")):
        generators = own_generators(dataset, shallow=not deep)
        first = _fields(dataset, generators, deep)
        if deep and (later := own_generators(dataset)).keys() - generators:  # One was made when it was first needed.
            first = _fields(dataset, generators := later, deep)
        second = _fields(dataset, generators, deep)
    steady = {name: values for name, values in first.items() if second.get(name) == values}
    return Sampled(digest(len(dataset), sorted(steady.items())), [name for name in first if name not in steady])


def _fields(dataset: Dataset, generators: dict[str, Generator], deep: bool) -> dict[str, list[str]]:
    fields = defaultdict(list)
    states = [(each, generator_state(each)) for each in generators.values()]
    try:
        for index in spread(len(dataset), ITEMS):
            reseed(derive(0, index))
            for generator, _ in states:
                seed_generator(generator, index)
            try:
                item = dataset[index]
            except Exception as error:  # Training reports it, with its step, if it ever reads this item.
                item = type(error).__name__
            for name, value in _leaves(item, "", {id(dataset): dataset} if deep else None):
                fields[name].append(value)
    finally:
        for generator, state in states:
            set_generator_state(generator, state)
    return fields


def _leaves(value: Any, name: str, seen: dict[int, object] | None, depth: int = 0) -> Iterator[tuple[str, str]]:
    """`seen` has the objects not to look inside. With None, it looks inside none."""
    if depth and isinstance(value, torch.Tensor | np.ndarray):
        value = _bounded(value)
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().contiguous()
        yield name, digest(tuple(dense.shape), dense.flatten().view(torch.uint8).numpy() if dense.numel() else None)
    elif depth > _DEPTH:
        return
    elif isinstance(value, Mapping) or (is_dataclass(value) and hasattr(value, "__dict__")):
        for key, entry in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from _leaves(entry, f"{name}.{key}", seen, depth + bool(depth))
    elif isinstance(value, list | tuple):
        for key, entry in enumerate(value):
            yield from _leaves(entry, f"{name}.{key}", seen, depth + bool(depth))
    elif isinstance(value, str):
        yield name, digest(value.rpartition("/")[2])  # It may be a path, which a move changes.
    elif isinstance(value, int | float | bytes):
        yield name, digest(value)
    elif hasattr(value, "__array_interface__") and not (array := np.asarray(value)).dtype.hasobject:
        yield name, digest(array)
    elif seen is not None and id(value) not in seen and not is_closed(value):
        seen[id(value)] = value
        with suppress(Exception):  # An object may hold anything. What came before it still counts.
            inside = islice(_leaves(_contents(value), name, seen, depth + 1), _MOST_INSIDE)
            # A key that is an object is named by its address, which is another in each process.
            yield from ((field, found) for field, found in inside if " at 0x" not in field)


def _bounded(array: torch.Tensor | np.ndarray) -> object:
    """An object may hold a large graph, or the array of the whole dataset."""
    if isinstance(array, np.ndarray):
        return array if array.size <= _MOST_NUMBERS else array.flat[:_MOST_NUMBERS]
    if array.layout != torch.strided:
        sparse = array.detach().to_sparse_coo().coalesce()
        return sparse.indices(), sparse.values()
    return array if array.numel() <= _MOST_NUMBERS else array.flatten()[:_MOST_NUMBERS]


def _contents(value: Any) -> object:
    if isinstance(value, set | frozenset):  # Its order is another in each process.
        return sorted(digest(*_leaves(entry, "", None)) for entry in value)
    if isinstance(value, deque):
        return list(value)
    if hasattr(type(value), "to_numpy") or isinstance(value, np.ndarray):  # such as a row of a pandas table
        return np.asarray(value).ravel()[:_MOST_INSIDE].tolist()
    return dict(attributes(value))
