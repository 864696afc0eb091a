"""Random streams as pure functions of the seed and a position in the run."""

import ctypes
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from functools import partial
from itertools import islice
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType
from typing import Any, TypeVar

import numpy as np
import torch

from runner.system.devices import backend
from runner.system.holdings import attributes, is_closed

Counter = TypeVar("Counter", int, np.ndarray)
Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
RandomState = tuple[torch.Tensor, Any, tuple[Any, ...], torch.Tensor | None]  # torch's, NumPy's, Python's, the device's
_MASK = 2**64 - 1
_numpy_seed = [-1]  # the latest that `seed_numpy` has given
_DEPTH, _SHALLOW_DEPTH = 64, 4
_MOST_CHILDREN = 64  # A longer list holds data, unless its first entries show otherwise.
_PROBED = 8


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
    LIVE = 11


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


def seed_generator(generator: Generator, key: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, random.Random):
        generator.seed(key & 0xFFFFFFFF)
    else:
        try:
            generator.seed(key & 0xFFFFFFFF)
        except TypeError:  # It was made with another bit generator than the default one.
            kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
            generator.set_state(kind(key).state)


def generator_state(generator: Generator) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def set_generator_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def own_generators(holder: object, shallow: bool = False) -> dict[str, Generator]:
    """Those that a dataset, its transforms or a collate object keep for themselves, by where each is kept.

    `shallow` looks only into plain attributes, lists and dicts, four deep. Some stored runs depend on what that finds.
    """
    found: dict[int, tuple[str, Generator]] = {}
    seen: dict[int, object] = {}
    # An object may hold a global one, as `self.draw = random.random` does.
    shared = map(id, (torch.default_generator, np.random.random.__self__, random.random.__self__))  # type: ignore[attr-defined]
    skipped = set() if shallow else set(shared)

    def visit(value: Any, path: str, depth: int) -> None:
        if issubclass(type(value), Generator):
            if id(value) not in skipped and not isinstance(value, random.SystemRandom):
                found.setdefault(id(value), (path, value))
        elif depth and shallow:
            children = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", {})
            if len(children) <= _MOST_CHILDREN:
                for name, child in _entries(children):
                    visit(child, f"{path}.{name}", depth - 1)
        elif depth and id(value) not in seen and not is_closed(value):
            seen[id(value)] = value
            before, entries = len(found), _entries(value, _MOST_CHILDREN + 1)
            if len(entries) > _MOST_CHILDREN:
                for name, child in entries[:_PROBED]:
                    visit(child, f"{path}[{name}]", depth - 1)
                is_code = issubclass(type(entries[0][1]), torch.utils.data.Dataset | torch.nn.Module)
                entries = _entries(value) if is_code or len(found) > before else []
            for name, child in entries:
                visit(child, f"{path}[{name}]", depth - 1)
            for name, child in _members(value):
                visit(child, f"{path}.{name}", depth - 1)

    visit(holder, "", _SHALLOW_DEPTH if shallow else _DEPTH)
    return dict(found.values())


def _entries(value: Any, most: int | None = None) -> list[tuple[object, object]]:
    """A container's first entries, named in the same way in every process. A set has no such names.

    They are copied in one call, since a thread may be filling the container.
    """
    kind = type(value)
    if issubclass(kind, dict | MappingProxyType):
        pairs = list(islice(dict.items(value) if issubclass(kind, dict) else value.items(), most))
        return [(repr(key) if type(key) is str else place, entry) for place, (key, entry) in enumerate(pairs)]
    if issubclass(kind, np.ndarray):
        return list(enumerate(islice(value.flat, most))) if value.dtype == object else []
    base: Any = next((each for each in (list, tuple, deque) if issubclass(kind, each)), None)
    return list(enumerate(list(islice(base.__iter__(value), most)))) if base else []


def _members(value: Any) -> Iterator[tuple[str, object]]:
    """What an object or its class has as attributes, and what a function has been given."""
    kind = type(value)
    if kind is FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is not set yet.
                yield name, cell.cell_contents
        yield from (("defaults", value.__defaults__), ("keyword defaults", value.__kwdefaults__))
    elif kind in (MethodType, BuiltinMethodType):
        yield "self", value.__self__
    elif issubclass(kind, partial):
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    # A Hugging Face stream only ever copies its generators. They are the seeds by which `take` and `skip` split it.
    keeps_seeds = kind.__module__ == "datasets.iterable_dataset"
    for name, member in attributes(value):
        if not (keeps_seeds and isinstance(member, Generator)):
            yield name, member
    for base in (base for base in kind.__mro__ if base.__module__ != "builtins"):
        for name, member in list(vars(base).items()):
            if not (name.startswith("__") or hasattr(type(member), "__get__")):
                yield f"{base.__name__}.{name}", member
