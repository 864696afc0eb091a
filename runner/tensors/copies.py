"""Copying a `state_dict` to the host, and giving its tensors back on the device that they were on."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.errors import RunError
from runner.protocols import Stateful
from runner.tensors.sharded import whole

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device)
ON_HOST = "on_host"  # in a checkpoint from an accelerator: the `host_paths` of each user's part


def snapshot(value: Any, where: str, to_host: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Any:
    """A copy on the host that `weights_only=True` can read back, and that training cannot change."""
    if isinstance(value, torch.Tensor):
        tensor = whole(value.detach())
        return to_host(tensor) if to_host else tensor.to("cpu", copy=True)
    if isinstance(value, Mapping):
        copy = OrderedDict((snapshot(k, where), snapshot(v, f"{where}.{k}", to_host)) for k, v in value.items())
        if not hasattr(value, "_metadata"):
            return dict(copy)
        copy._metadata = value._metadata  # type: ignore[attr-defined]  # the versions of a model's layers
        return copy
    if type(value) in (list, tuple, set):
        return type(value)(snapshot(entry, where, to_host) for entry in value)
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in _PLAIN:
        return value
    raise RunError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold without unsafe pickling. "
        "Have state_dict() return tensors, numbers, text, lists and dicts."
    )


def host_paths(state: object) -> list[str]:
    """Where `state` has tensors on the CPU."""
    found: list[str] = []

    def note(path: str, tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            found.append(path)
        return tensor

    _mapped(note, state)
    return found


def placed(state: Any, on_host: Collection[str], device: torch.device) -> Any:
    """`state` with its tensors on `device`, except those at the paths `on_host`."""
    if device.type == "cpu":
        return state
    return _mapped(lambda path, tensor: tensor if path in on_host else tensor.to(device), state)


def load_on_device(part: Stateful, name: str, checkpoint: Mapping[str, Any], device: torch.device) -> None:
    """A checkpoint from a CPU cannot say which tensors belong on the host. There the part's present state decides."""
    on_host = checkpoint.get(ON_HOST, {}).get(name)
    if on_host is None and device.type != "cpu":
        on_host = host_paths(part.state_dict())
    part.load_state_dict(placed(checkpoint["state"][name], on_host or (), device))


def _mapped(change: Callable[[str, Tensor], Tensor], value: object, path: str = "") -> object:
    if isinstance(value, Tensor):
        return change(path, value)
    if isinstance(value, dict):
        new = copy.copy(value)  # A module's state dict has the versions of its layers in an attribute.
        new.update({key: _mapped(change, entry, f"{path}/{key}") for key, entry in value.items()})
        return new
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return type(value)(_mapped(change, entry, f"{path}/{index}") for index, entry in enumerate(value))
    return value
