"""A digest of a user's own data set, from a few of its items."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch

from runner.data.digests import digest, spread
from runner.protocols import Dataset
from runner.system.seeding import Generator, derive, own_generators, random_state_kept, reseed

ITEMS = 8


def items_digest(dataset: Dataset) -> str:
    """Each item is read twice with the same seed. Fields that still differ cannot be seeded, and are left out."""
    generators = own_generators(dataset)
    with random_state_kept(torch.device("cpu")):
        first, second = (_fields(dataset, generators) for _ in range(2))
    return digest(len(dataset), sorted(entry for entry in first.items() if second.get(entry[0]) == entry[1]))


def _fields(dataset: Dataset, generators: list[Generator]) -> dict[str, list[str]]:
    fields = defaultdict(list)
    for index in spread(len(dataset), ITEMS):
        reseed(derive(0, index))
        with ExitStack() as restore:
            for generator in generators:
                _seed(generator, index, restore)
            try:
                item = dataset[index]
            except Exception as error:  # Training reports it, with its step, if it ever reads this item.
                item = type(error).__name__
        for name, value in _leaves(item, ""):
            fields[name].append(value)
    return fields


def _leaves(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().contiguous()
        yield name, digest(tuple(dense.shape), dense.flatten().view(torch.uint8).numpy() if dense.numel() else None)
    elif isinstance(value, Mapping) or (is_dataclass(value) and hasattr(value, "__dict__")):
        for key, entry in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from _leaves(entry, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for key, entry in enumerate(value):
            yield from _leaves(entry, f"{name}.{key}")
    elif isinstance(value, str):
        yield name, digest(value.rpartition("/")[2])  # It may be a path, which a move changes.
    elif isinstance(value, int | float | bytes):
        yield name, digest(value)
    elif hasattr(value, "__array_interface__") and not (array := np.asarray(value)).dtype.hasobject:
        yield name, digest(array)


def _seed(generator: Generator, seed: int, restore: ExitStack) -> None:
    if isinstance(generator, torch.Generator):
        restore.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        restore.callback(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif isinstance(generator, np.random.RandomState):
        restore.callback(generator.set_state, generator.get_state())
        generator.seed(seed)
    else:
        restore.callback(generator.setstate, generator.getstate())
        generator.seed(seed)
