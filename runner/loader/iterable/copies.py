"""Copying a stream, so that reading it leaves nothing behind for the next reading."""

import copy
from collections.abc import Iterator
from itertools import islice
from types import ModuleType
from typing import TypeVar

import numpy as np
import torch

T = TypeVar("T")
_LARGE = 2**24  # bytes
_DEPTH = 6
_MOST_SEARCHED = 10_000  # entries of a list or a map


def fresh_copy(dataset: T, *kept: object) -> T:
    """A deep copy that shares `kept`, models and large arrays: copying a memory map would read all of it."""
    return copy.deepcopy(dataset, {id(shared): shared for shared in (*kept, *_shared(dataset, _DEPTH, set()))})


def _shared(value: object, depth: int, seen: set[int]) -> Iterator[object]:
    if isinstance(value, torch.nn.Module | np.memmap | ModuleType):
        yield value
    elif isinstance(value, np.ndarray):
        if value.nbytes >= _LARGE or isinstance(value.base, np.memmap):
            yield value
    elif isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.untyped_storage().nbytes() >= _LARGE:
            yield value
    elif depth and id(value) not in seen:
        seen.add(id(value))
        held = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        for child in islice(held.values() if isinstance(held, dict) else held, _MOST_SEARCHED):
            yield from _shared(child, depth - 1, seen)
