"""A value as plain data that `weights_only=True` reads. decoding.py is the way back.

A number, a text and None stand for themselves. Anything else is a tuple: its kind, whether the object was there when
training began and so is to be refilled in place, and its content.
"""

import hashlib
import math
import pickle
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.checkpoint.checksum import crc32
from runner.introspection.state.holders import Container, is_holder, is_outside, is_plain_tensor, members
from runner.introspection.state.ownership import is_users
from runner.store.redaction import redact
from runner.system.seeding import Generator, generator_state
from runner.tensors.sharded import is_sharded, local

MOST_VALUES = 200_000  # objects in one attribute. Numbers in a list of nothing else do not count.
_DEEPEST = 50
_NUMBERS = {type(None), bool, int, float, complex}
_PLAIN = {*_NUMBERS, str, bytes, torch.Size, torch.dtype, torch.device}
_CONTAINERS = {list, tuple, set, frozenset, dict, OrderedDict, defaultdict, Counter, deque}
_FACTORIES = {int, float, str, SimpleNamespace, *_CONTAINERS}


class Encoder:
    """Encodes values one after another. An object that several of them hold is encoded once."""

    def __init__(
        self, names: Mapping[int, str], at_start: Collection[int] = (), most_values: int | None = MOST_VALUES
    ) -> None:
        """`names` has, by id, the objects that are saved elsewhere. `at_start` has the ids of the original ones."""
        self.names, self.at_start, self.most_values = names, at_start, most_values or math.inf
        self.met: dict[int, tuple[object, str, int]] = {}  # each object, its attribute, and its number in that

    def __call__(self, name: str, value: object) -> Any:
        """Its tensors are the live ones."""
        self.name, self.count, self.bytes, self.has_arrays = name, 0, 0, False
        self.problem: str | None = None  # why the value cannot be restored
        self.unseen: str | None = None  # an object in it whose changes cannot be seen
        return self._encode(value, 0)

    def _encode(self, value: Any, depth: int) -> object:
        if type(value) in _PLAIN:
            self.bytes += len(value) if isinstance(value, str | bytes) else 8
            return self._refuse("it holds a secret") if isinstance(value, str) and redact(value) != value else value
        if id(value) in self.names:
            return "named", False, self.names[id(value)]
        if id(value) in self.met:
            return "same", False, *self.met[id(value)][1:]
        self.count += 1
        if self.count > self.most_values or depth > _DEEPEST:
            return self._refuse(f"it holds more than {MOST_VALUES:,} objects, or nests them more than {_DEEPEST} deep")
        if not isinstance(value, tuple | frozenset | Enum | np.generic):
            self.met[id(value)] = value, self.name, self.count
        is_original = id(value) in self.at_start
        kind, *content = self._content(value, is_original, depth + 1)
        return kind, is_original, *content

    def _content(self, value: Any, is_original: bool, depth: int) -> tuple[object, ...]:
        kind = type(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUmM":
            self.bytes, self.has_arrays = self.bytes + value.nbytes, self.has_arrays or kind is np.ndarray
            raw = np.frombuffer(bytearray(value.tobytes()), np.uint8)
            content = raw.tobytes() if raw.size < 1024 else torch.from_numpy(raw)  # Each tensor is a file in the zip.
            return "array", value.dtype.str, list(value.shape) if kind is np.ndarray else None, content
        if isinstance(value, Generator) and not is_outside(value):
            self.has_arrays = True
            family = next(base for base in Generator.__args__ if isinstance(value, base))
            state = Encoder({})("", generator_state(value))
            return "generator", f"{family.__module__.partition('.')[0]}.{family.__name__}", _place(value), state
        name = class_name(kind)
        if isinstance(value, Enum) and name and value.name in kind.__members__:
            return "enum", name, value.name
        if isinstance(value, Container) and (name or is_original):
            return self._container(value, name, is_original, depth)
        is_plain_object = is_holder(value) and (is_users(kind) or kind is SimpleNamespace)
        if is_plain_object and not isinstance(value, nn.Module) and (name or is_original):
            return "object", name, {key: self._encode(held, depth) for key, held in members(value).items()}
        return self._opaque(value)

    def _tensor(self, tensor: Tensor) -> tuple[object, ...]:
        own = local(tensor.detach())
        if not is_plain_tensor(own):
            return self._refuse(f"it holds a {type(tensor).__name__} that is no plain tensor")
        self.bytes, self.has_arrays = self.bytes + own.numel() * own.itemsize, True
        role = "shard" if is_sharded(tensor) else "parameter" if isinstance(tensor, nn.Parameter) else "plain"
        return "tensor", own, role, tensor.requires_grad and tensor.is_leaf, own.is_cpu

    def _container(self, value: Any, name: str | None, is_original: bool, depth: int) -> tuple[object, ...]:
        option: int | str | None = value.maxlen if isinstance(value, deque) else None
        if isinstance(value, defaultdict) and value.default_factory:
            option = class_name(value.default_factory)
            if not (option or is_original):
                return self._refuse("it holds a new defaultdict whose default is a function")
        if isinstance(value, dict):
            entries = [self._encode(part, depth) for pair in value.items() for part in pair]
        elif set(map(type, value)) <= _NUMBERS:
            entries, self.bytes = list(value), self.bytes + 8 * len(value)
        else:  # A set's order differs from one process to the next.
            ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            entries = [self._encode(entry, depth) for entry in ordered]
        return "container", name, option, entries

    def _opaque(self, value: object) -> tuple[object, ...]:
        kind = type(value).__name__
        if isinstance(value, nn.Module):
            return self._refuse(f"its {kind} was not there when training began", kind)
        if (is_users(type(value)) and not is_holder(value)) or (isinstance(value, Iterator) and not is_outside(value)):
            self.unseen = kind
        return self._refuse(f"it holds a {kind}", re.sub(r" at 0x\w+", "", redact(repr(value)))[:10_000])

    def _refuse(self, problem: str, look: str = "") -> tuple[object, ...]:
        self.problem = self.problem or problem
        return "opaque", look


def _place(generator: Generator) -> str:
    """What a new one is made with: a torch generator's type of device, or the algorithm of NumPy's."""
    if isinstance(generator, torch.Generator):
        return generator.device.type
    state = generator_state(generator)
    return state["bit_generator"] if isinstance(state, dict) else ""


def class_name(kind: Any) -> str | None:
    """The name by which a resume finds a class again, if it can."""
    name = f"{getattr(kind, '__module__', '')}:{getattr(kind, '__qualname__', '')}"
    return name if find_class(name) is kind else None


def find_class(name: str | None) -> Any:
    """Nothing is imported, and of Python's and the libraries' classes only containers and enums are found."""
    module, _, path = (name or "").partition(":")
    kind = reduce(lambda holder, part: getattr(holder, part, None), path.split("."), sys.modules.get(module))
    is_safe = isinstance(kind, type) and (kind in _FACTORIES or is_users(kind) or issubclass(kind, Enum))
    return kind if is_safe else None


def digest(state: object) -> bytes:
    """Of plain data with tensors. Equal values have the same, whichever of their parts are one object."""
    found = hashlib.blake2b(digest_size=16)
    pickler = _Digesting(SimpleNamespace(write=found.update))
    pickler.fast = True
    pickler.dump(state)
    return found.digest()


class _Digesting(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        own = local(value.detach())
        parts = [own] if own.layout == torch.strided else [(own := own.to_sparse().coalesce()).indices(), own.values()]
        raw = (part.resolve_conj().reshape(-1).contiguous().view(torch.uint8) for part in parts if part.numel())
        return str, ((str(own.dtype), tuple(own.shape), *map(crc32, raw)),)
