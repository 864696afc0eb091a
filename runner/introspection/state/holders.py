"""Reading and setting what an object holds: its attributes, or a function's closure, or a container's entries."""

import random
from collections import deque
from collections.abc import Iterable
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from runner.introspection.state.ownership import OUTPUTS, in_state_dict, is_users, is_users_attribute, package_of
from runner.system.holdings import attributes
from runner.system.internals import buffer_slots
from runner.system.seeding import Generator

Key = str | int
Container = list | tuple | dict | set | frozenset | deque
STATE = "state_dict()"  # stands among an object's members for what that method gives
_EMPTY = CellType()
_MOST_ENTRIES = 1000  # A longer container holds data, not parts.
_DATA = (Tensor, np.ndarray, np.generic, Generator, Enum, int, float, str, bytes, type, ModuleType, Container)


def is_outside(value: object) -> bool:
    """Whether it is a file, a lock, a logger or the like, or a part of runner or Lightning."""
    kind = type(value)
    if isinstance(value, ModuleType | RemovableHandle | random.SystemRandom) or package_of(kind) in OUTPUTS:
        return True
    return kind.__module__.startswith(("runner.", "torch.utils.tensorboard", "lightning", "pytorch_lightning")) and (
        not isinstance(value, nn.Module | Container)
    )


def is_holder(value: object) -> bool:
    """Whether its members are searched, one by one. Any other value is taken as a whole."""
    if isinstance(value, nn.Module | SimpleNamespace | partial | MethodType):
        return True
    if isinstance(value, FunctionType):
        return is_users(value)
    if isinstance(value, dict):
        return len(value) <= _MOST_ENTRIES and all(isinstance(key, Key) for key in value) and _any(value.values())
    if isinstance(value, list | tuple):
        return len(value) <= _MOST_ENTRIES and _any(value)
    if isinstance(value, _DATA) or is_outside(value):
        return False
    kind = type(value)
    return has_state_dict(kind) or (is_users(kind) and (hasattr(value, "__dict__") or hasattr(kind, "__slots__")))


def _any(entries: Iterable[object]) -> bool:
    return any(not isinstance(entry, Container) and is_holder(entry) for entry in entries)


def is_plain_tensor(value: object) -> bool:
    """Whether a copy of its values is all that it takes to put it back. A device may have a class of its own."""
    if not isinstance(value, Tensor) or value.is_meta or value.is_quantized or value.is_nested:
        return False
    return type(value) in (Tensor, nn.Parameter) or not (value.is_cpu or hasattr(value, "full_tensor"))


def has_state_dict(kind: type) -> bool:
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


def members(holder: Any, is_saved: bool = False) -> dict[Key, object]:
    """`is_saved`: a checkpoint has the holder's `state_dict`, so what is in that is left out."""
    if isinstance(holder, Container):
        return dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))
    if isinstance(holder, MethodType):
        return {"__self__": holder.__self__}
    if isinstance(holder, partial):
        return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    if isinstance(holder, FunctionType):
        cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
        return dict([*((name, cell.cell_contents) for name, cell in cells if cell != _EMPTY), *vars(holder).items()])
    kind: type = type(holder)
    found = dict(attributes(holder))
    parts: dict[Key, object] = {}
    if isinstance(holder, nn.Module):
        persistent, temporary = buffer_slots(holder)
        found |= temporary
        parts |= dict(holder.named_children())
        if not is_saved:
            parts.update([*holder.named_parameters(recurse=False), *persistent.items()])
    elif isinstance(holder, Optimizer) and is_saved:  # runner saves these, and never calls its `state_dict`.
        found = {name: value for name, value in found.items() if name not in ("state", "param_groups", "defaults")}
        found, is_saved = {name: value for name, value in found.items() if not isinstance(value, Optimizer)}, False
    elif has_state_dict(kind) and not is_saved:
        parts[STATE], is_saved = holder.state_dict(), True
        found = found if is_users(kind) else {}
    if is_saved:
        named = in_state_dict(kind)
        found = {} if named is None else {name: value for name, value in found.items() if name not in named}
    return parts | {name: value for name, value in found.items() if is_users_attribute(kind, name, value)}


def assign(holder: Any, key: Key, value: object) -> None:
    if isinstance(holder, Container) or isinstance(key, int):
        holder[key] = value
    elif key == STATE:
        holder.load_state_dict(value)
    elif isinstance(holder, FunctionType) and key in (names := holder.__code__.co_freevars):
        assert holder.__closure__
        holder.__closure__[names.index(key)].cell_contents = value
    elif isinstance(holder, nn.Module) and _is_bare(value) and key in holder._parameters:
        holder._parameters[key] = value  # type: ignore[assignment]  # A copy may have a plain tensor there.
    else:  # A module sorts its attributes by kind. Any other `__setattr__` may refuse, or pass the value on.
        (setattr if isinstance(holder, nn.Module) else object.__setattr__)(holder, key, value)


def _is_bare(value: object) -> bool:
    """`setattr` refuses such a tensor in a parameter's place."""
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def refill(container: Any, entries: Iterable[object]) -> None:
    """Change a container in place. A dict's `entries` are pairs."""
    container.clear()
    if isinstance(container, dict):
        for key, entry in entries:  # type: ignore[misc]  # A Counter's `update` would count the pairs.
            container[key] = entry  # type: ignore[has-type]
    else:
        (container.update if isinstance(container, set) else container.extend)(entries)
