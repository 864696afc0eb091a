"""Finding a device's back end, and moving data to a device."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from runner.system.backend import Backend
from runner.system.cuda import Cuda

log = logging.getLogger(__name__)
CPU = torch.device("cpu")
_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


@cache
def backend(kind: str) -> Backend:
    return Cuda(kind) if kind == "cuda" else Backend(kind)


def accelerator() -> Backend | None:
    """The one that torch reports, if this machine has such a device."""
    device = torch.accelerator.current_accelerator()
    return backend(device.type) if device is not None and backend(device.type).count() else None


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), CPU)


def to_device(value: Any, device: torch.device) -> Any:
    """Move the tensors in `value`, however they are nested. An object with a `to` method is moved by that."""
    if device.type == "cpu" and torch.accelerator.current_accelerator() is None:  # Nothing can be anywhere else.
        return value
    own = backend(device.type)

    def move(tensor: Tensor) -> Tensor:
        if not own.has_float64 and tensor.dtype in _SINGLE:
            tensor = tensor.to(_narrower(device.type, tensor.dtype))
        return tensor.to(device, non_blocking=own.has_streams)

    return map_tensors(move, value, lambda holder: holder.to(device))


def map_tensors(change: Callable[[Tensor], Any], value: Any, whole: Callable[[Any], Any] | None = None) -> Any:
    """`value` with each tensor changed, in containers of the same classes. `value` itself stays as it is.

    `whole` gets the objects that have a `to` method: they know best what moves, as a `PackedSequence` does.
    """
    if isinstance(value, Tensor):
        return change(value)
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([map_tensors(change, entry, whole) for entry in value])
    if whole and callable(getattr(kind, "to", None)):
        result = whole(value)
        return value if result is None else result
    if isinstance(value, Mapping):
        return _mapping_like(value, {key: map_tensors(change, entry, whole) for key, entry in value.items()})
    if isinstance(value, tuple):
        entries = [map_tensors(change, entry, whole) for entry in value]
        return kind(*entries) if hasattr(value, "_fields") else kind(entries)
    if isinstance(value, list):
        changed = copy.copy(value)
        changed[:] = [map_tensors(change, entry, whole) for entry in value]
        return changed
    if dataclasses.is_dataclass(kind) or kind.__name__ == "SimpleNamespace":
        changed = copy.copy(value)
        for name in vars(value) if hasattr(value, "__dict__") else [f.name for f in dataclasses.fields(value)]:
            object.__setattr__(changed, name, map_tensors(change, getattr(value, name), whole))  # It may be frozen.
        return changed
    return value


def _mapping_like(old: Mapping[Any, Any], entries: dict[Any, Any]) -> Mapping[Any, Any]:
    if type(old) is dict:
        return entries
    if all(entries[key] is entry for key, entry in old.items()):
        return old
    if isinstance(old, dict) or isinstance(getattr(old, "data", None), dict):
        new = copy.copy(old)  # It keeps the attributes, and a constructor may take anything.
        assert isinstance(new, MutableMapping)
        for key, entry in entries.items():
            new[key] = entry
        return new
    return type(old)(entries)  # type: ignore[call-arg]


@cache  # so that it is said once
def _narrower(kind: str, dtype: torch.dtype) -> torch.dtype:
    log.warning(
        f"{kind.upper()} has no {dtype}, so such data is rounded to {_SINGLE[dtype]}. trainer.device=cpu keeps it."
    )
    return _SINGLE[dtype]
