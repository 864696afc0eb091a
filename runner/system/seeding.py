"""Random streams as pure functions of the seed and a position in the run."""

import ctypes
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from runner.system.devices import backend

Counter = TypeVar("Counter", int, np.ndarray)
Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
RandomState = tuple[torch.Tensor, Any, tuple[Any, ...], torch.Tensor | None]  # torch's, NumPy's, Python's, the device's
_MASK = 2**64 - 1
_numpy_seed = [-1]  # the latest that `seed_numpy` has given
_DEPTH = 4
_MOST_CHILDREN = 64  # A longer list holds data, not transforms.


class Stream(IntEnum):
    """Stored runs depend on these numbers."""

    ORDER = 1
    SAMPLE = 2
    AUGMENT = 3
    STEP = 4
    VALIDATION = 5
    SPLIT = 6
    SLICE = 7
    END = 8
    UPDATE = 10


def mix(key: int, counter: Counter) -> Counter:
    """SplitMix64's output number `counter` from the state `key`, for one counter or an array of uint64."""
    x = (counter + 1) * 0x9E3779B97F4A7C15 + key & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def derive(seed: int, *position: int) -> int:
    # A hash rather than shifts, because the generators ignore a seed's bits above 32.
    key = mix(0, seed)
    for part in position:
        key = mix(key, part)
    return key


def permutation(size: int, key: int) -> np.ndarray:
    # NumPy keeps the stream of RandomState the same in every release; it does not for Generator.
    return np.random.RandomState([key >> 32, key & 0xFFFFFFFF]).permutation(size)


def reseed(key: int, device: torch.device | None = None) -> None:
    """Seed torch, NumPy and `random`. `torch.manual_seed` visits every backend and is far slower."""
    torch.default_generator.manual_seed(key)
    seed_numpy(key)
    random.seed(key)
    if device is not None and device.type != "cpu":
        backend(device.type).seed(device, key)


def seed_numpy(key: int) -> None:
    # The same 32 bits would give NumPy the very words that torch gets.
    _numpy_seed[0] = seed = (key >> 32) ^ (key + 1 & 0xFFFFFFFF)
    np.random.seed(seed)


def seed_everything(seed: int) -> None:
    """What a plain script does before it builds its model, so that the two start from the same weights."""
    torch.manual_seed(seed & _MASK)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


def random_state(device: torch.device) -> RandomState:
    on_device = None if device.type in ("cpu", "meta") else backend(device.type).module.get_rng_state(device)
    return torch.get_rng_state(), _numpy_state(), random.getstate(), on_device


def _numpy_state() -> Any:
    """Copying NumPy's state takes a tenth of a small model's step. Until the first draw, its first word is its seed."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]  # Its stubs do not list it.
    first = ctypes.c_uint32.from_address(generator.ctypes.state_address).value
    return first if first == _numpy_seed[0] else np.random.get_state()


def set_random_state(state: RandomState, device: torch.device) -> None:
    torch.set_rng_state(state[0])
    (np.random.seed if isinstance(state[1], int) else np.random.set_state)(state[1])
    random.setstate(state[2])
    if state[3] is not None and device.type != "cpu":
        backend(device.type).module.set_rng_state(state[3], device)


def storable(state: RandomState) -> RandomState:
    """The same state without NumPy's array, which a checkpoint cannot hold."""
    if isinstance(state[1], int):
        return state
    kind, keys, *rest = state[1]
    return state[0], (kind, keys.tolist(), *rest), state[2], state[3]


def remember_random_state(device: torch.device) -> Callable[[], None]:
    """Returns a function that puts torch's, NumPy's and Python's generators back as they are now."""
    return partial(set_random_state, random_state(device), device)


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    restore = remember_random_state(device)
    try:
        yield
    finally:
        restore()


def own_generators(dataset: object) -> list[Generator]:
    """Those that a data set, or its transforms, keep for themselves."""
    return list({id(found): found for found in _generators(dataset, _DEPTH)}.values())


def _generators(holder: object, depth: int) -> Iterator[Generator]:
    if isinstance(holder, Generator):
        if not isinstance(holder, random.SystemRandom):
            yield holder
    elif depth:
        children = holder if isinstance(holder, list | tuple | dict) else getattr(holder, "__dict__", {})
        if len(children) <= _MOST_CHILDREN:
            for child in children.values() if isinstance(children, Mapping) else children:
                yield from _generators(child, depth - 1)
