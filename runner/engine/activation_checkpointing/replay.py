"""Making a module's call again just as it was, and leaving no trace of the second one."""

import copy
import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.engine.activation_checkpointing.blocks import KEY
from runner.errors import RunError
from runner.system.internals import write_count
from runner.system.seeding import random_state_kept

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"_buffers"}
_ARGUMENT_DEPTH = 6  # reaches the tensors in a transformers cache


class Inputs:
    """A call's arguments. The model may go on to append to a list among them, or to write over a tensor."""

    def __init__(self, name: str, call: object, with_copies: bool) -> None:
        self.name = name
        self.tensors: dict[int, tuple[Tensor, bool, int, Tensor | None]] = {}
        aliases: dict[int, Tensor] = {}  # Attention asks whether its query is its key.

        def hold(tensor: Tensor) -> Tensor:
            if id(tensor) not in aliases:
                alias = aliases[id(tensor)] = tensor.detach()
                spare = alias.clone() if with_copies else None
                self.tensors[id(alias)] = alias, tensor.requires_grad, write_count(alias), spare
            return aliases[id(tensor)]

        self.call = _copied(call, hold, _ARGUMENT_DEPTH, {})

    def overwritten(self) -> bool:
        return any(write_count(alias) != version for alias, _, version, _ in self.tensors.values())

    def again(self) -> Any:
        fresh = {}
        for key, (alias, requires_grad, version, spare) in self.tensors.items():
            if write_count(alias) == version:
                fresh[key] = alias.detach().requires_grad_(requires_grad)
            elif spare is not None:
                fresh[key] = spare.detach().requires_grad_(requires_grad).clone()
            else:
                raise RunError(
                    f"{KEY}: an input of {self.name} was changed in place, as it was not in the first pass, "
                    "so the module cannot be run again. Give a regex that leaves it out."
                )
        return _copied(self.call, lambda alias: fresh[id(alias)], _ARGUMENT_DEPTH, {})


class Moment:
    """What a call depends on beside its arguments and weights: attributes, buffers, random streams and autocast."""

    def __init__(self, layers: list[nn.Module], inputs: Inputs) -> None:
        tensors = chain((held[0] for held in inputs.tensors.values()), layers[0].parameters())
        self.device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
        self.layers, self.attributes = layers, _attributes([vars(layer) for layer in layers])
        self.streams = torch.get_rng_state(), np.random.get_state(), random.getstate()
        self.backend = None if self.device.type == "cpu" else torch.get_device_module(self.device)
        self.device_stream = self.backend.get_rng_state(self.device) if self.backend else None
        self.autocast = torch.get_autocast_dtype(self.device.type), torch.is_autocast_enabled(self.device.type)

    def note_modes(self) -> None:
        """After the call, in which a batch norm that got a single value has been put in eval mode."""
        for layer, attributes in zip(self.layers, self.attributes, strict=True):
            attributes["training"] = layer.training

    @contextmanager
    def revisited(self) -> Iterator[None]:
        present = [vars(layer) for layer in self.layers]
        with random_state_kept(self.device), torch.autocast(self.device.type, *self.autocast):
            torch.set_rng_state(self.streams[0])
            np.random.set_state(self.streams[1])
            random.setstate(self.streams[2])
            if self.backend:
                self.backend.set_rng_state(self.device_stream, self.device)
            try:
                self._use(_attributes(self.attributes))
                yield
            finally:
                self._use(present)

    def _use(self, attributes: list[dict[str, Any]]) -> None:
        for layer, own in zip(self.layers, attributes, strict=True):
            object.__setattr__(layer, "__dict__", own)


def _attributes(layers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Copies that a call may change. Layers that share a buffer or a generator share its copy."""
    copies: dict[int, Any] = {}

    def duplicate(value: Tensor) -> Tensor:
        if id(value) not in copies:
            copies[id(value)] = value if value.requires_grad or isinstance(value, nn.Parameter) else value.clone()
        return copies[id(value)]

    return [
        own | {k: _copied(v, duplicate, 1, copies) for k, v in own.items() if k not in _TORCHS_OWN} for own in layers
    ]


def _copied(value: Any, leaf: Callable[[Tensor], Tensor], depth: int, generators: dict[int, Any]) -> Any:
    """Copy containers to `depth` levels, and other objects above the last. `leaf` gives each tensor's stand-in."""
    if isinstance(value, Tensor):
        return leaf(value)
    if isinstance(value, _GENERATORS):
        return copy.deepcopy(value, generators)
    if not depth:
        return value
    if type(value) in (list, tuple):
        return type(value)(_copied(entry, leaf, depth - 1, generators) for entry in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_copied(entry, leaf, depth - 1, generators) for entry in value)
    if isinstance(value, dict):
        mapping = copy.copy(value)
        for key, entry in value.items():
            mapping[key] = _copied(entry, leaf, depth - 1, generators)
        return mapping
    if depth > 1 and hasattr(value, "__dict__") and not (callable(value) or inspect.ismodule(value)):
        twin = copy.copy(value)
        if twin is value:  # as an enum's member is
            return value
        vars(twin).update({key: _copied(entry, leaf, depth - 1, generators) for key, entry in vars(value).items()})
        return twin
    return value
