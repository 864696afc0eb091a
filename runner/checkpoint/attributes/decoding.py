"""Values from what encoding.py made of them. No constructor of a user's class runs, and nothing is imported."""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.checkpoint.attributes.encoding import find_class
from runner.introspection.state.holders import Container, assign, is_holder, members, refill
from runner.system.seeding import Generator, set_generator_state
from runner.tensors.sharded import is_sharded, local

_ALGORITHMS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


class Misfit(Exception):
    """The value cannot be made in this process. The text says why."""


class Decoder:
    """Decodes values in the order in which they were encoded."""

    def __init__(self, named: Mapping[str, object], device: torch.device, from_cpu: bool = False) -> None:
        """`from_cpu`: the run was on a CPU, so it cannot say which tensors belong on the host."""
        self.named, self.device, self.from_cpu = named, device, from_cpu
        self.met: dict[tuple[str, int], object] = {}

    def __call__(self, name: str, encoded: object, live: object) -> Any:
        """`live` is the present value, which is refilled where the saved one was an original object."""
        self.name, self.count = name, 0
        return self._decode(encoded, live)

    def _decode(self, encoded: Any, live: Any) -> Any:
        if type(encoded) is not tuple:
            return encoded
        kind, is_original, *content = encoded
        if kind in ("named", "same"):
            found = self.named.get(content[0]) if kind == "named" else self.met.get(tuple(content))
            if found is None:
                raise Misfit(f"it refers to {content[0]}, which is gone")
            return found
        self.count += 1
        place = self.name, self.count
        if kind == "container":
            return self._container(place, live, is_original, *content)
        if kind == "object":
            return self._object(place, live, is_original, *content)
        if kind == "enum":
            return _class(content[0])[content[1]]
        makers: dict[str, Callable[..., object]] = {"tensor": self._tensor, "generator": self._generator}
        self.met[place] = value = makers.get(kind, _array)(live, is_original, *content)
        return value

    @torch.no_grad()
    def _tensor(self, live: Any, is_original: bool, saved: Tensor, role: str, trains: bool, on_host: bool) -> Tensor:
        has_live = isinstance(live, Tensor) and is_sharded(live) == (role == "shard")
        fits = has_live and (local(live).shape, live.dtype, live.layout) == (saved.shape, saved.dtype, saved.layout)
        if role == "shard" and not fits:
            raise Misfit("it was a shard of FSDP, and there is no such shard to fill")
        if role == "shard" and not is_original:
            live = torch.empty_like(live)
        if fits and (is_original or role == "shard") and 0 not in live.stride():
            local(live).copy_(saved)
            return live
        device = (live.device if has_live else self.device) if self.from_cpu else "cpu" if on_host else self.device
        tensor = saved.to(device, copy=True)
        return nn.Parameter(tensor, trains) if role == "parameter" else tensor.requires_grad_(trains)

    def _generator(self, live: Any, is_original: bool, family: str, place: str, state: object) -> Generator:
        generator: Generator
        if family == "torch.Generator":
            if place not in ("cpu", self.device.type):
                raise Misfit(f"it is a generator of the device {place}")
            generator = torch.Generator("cpu" if place == "cpu" else self.device)
        elif family == "random.Random":
            generator = random.Random()
        else:
            generator = (np.random.Generator if "Generator" in family else np.random.RandomState)(_ALGORITHMS[place]())
        generator = live if is_original and isinstance(live, type(generator)) else generator
        set_generator_state(generator, Decoder({}, self.device)("", state, None))
        return generator

    def _container(
        self, place: tuple[str, int], live: Any, is_original: bool, name: str | None, option: Any, entries: list[Any]
    ) -> Container:
        kind: Any = type(live) if name is None and isinstance(live, Container) else _class(name)
        old: Any = live if type(live) is kind else ()
        if {tuple, frozenset} & set(kind.__mro__):
            return getattr(kind, "_make", kind)(self._entries(entries, old))
        container = live if is_original and type(live) is kind else kind.__new__(kind)
        if container is not live and isinstance(container, deque):
            deque.__init__(container, (), option)
        elif container is not live and isinstance(container, defaultdict) and option:
            container.default_factory = _class(option)
        self.met[place] = container
        refill(container, self._pairs(entries, dict(old)) if issubclass(kind, dict) else self._entries(entries, old))
        return container

    def _entries(self, entries: list[Any], old: Container) -> list[object]:
        present = iter(old)
        return [self._decode(entry, next(present, None)) for entry in entries]

    def _pairs(self, entries: list[Any], old: dict[object, object]) -> list[tuple[object, object]]:
        pairs = zip(entries[::2], entries[1::2], strict=True)
        return [(made := self._decode(key, None), self._decode(entry, old.get(made))) for key, entry in pairs]

    def _object(
        self, place: tuple[str, int], live: Any, is_original: bool, name: str | None, saved: dict[str, object]
    ) -> object:
        kind: Any = type(live) if name is None and is_holder(live) else _class(name)
        self.met[place] = made = live if is_original and type(live) is kind else kind.__new__(kind)
        old = members(live) if type(live) is kind else {}
        for key, entry in reversed([(key, self._decode(entry, old.get(key))) for key, entry in saved.items()]):
            assign(made, key, entry)  # Its `load_state_dict` comes last, since it may need the rest.
        return made


def _array(live: object, is_original: bool, dtype: str, shape: list[int] | None, raw: bytes | Tensor) -> object:
    flat = np.frombuffer(raw if isinstance(raw, bytes) else raw.cpu().numpy().data, np.dtype(dtype))
    if shape is None:
        return flat[0]
    array = flat.reshape(shape)
    fits = isinstance(live, np.ndarray) and (live.shape, live.dtype) == (array.shape, array.dtype)
    if is_original and fits and isinstance(live, np.ndarray) and live.flags.writeable:
        live[...] = array
        return live
    return array.copy()


def _class(name: str | None) -> Any:
    if (kind := find_class(name)) is None:
        raise Misfit(f"its class {name.replace(':', '.')} is gone" if name else "it is now of another class")
    return kind
