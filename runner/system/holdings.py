"""What an object holds, read without running any of its code."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from types import MemberDescriptorType, ModuleType

import numpy as np
import torch

# They hold no other objects, or else the whole program.
_CLOSED = (str, bytes, int, float, type(None), PurePath, torch.Tensor, np.generic, type, ModuleType, logging.Logger)
_TRAINER = "runner.lightning.trainer"  # A data module's `trainer` leads to the whole run.


def is_closed(value: object) -> bool:
    """Whether a walk through a user's objects should stay out of this one. A model is not part of the data."""
    if issubclass(type(value), torch.nn.Module):
        return any(parameter.requires_grad for parameter in value.parameters())  # type: ignore[attr-defined]
    return issubclass(type(value), _CLOSED) or type(value).__module__ == _TRAINER


def attributes(holder: object) -> Iterator[tuple[str, object]]:
    """Those in its `__dict__` and in its slots, by name."""
    with suppress(AttributeError):
        yield from list(object.__getattribute__(holder, "__dict__").items())
    for kind in type(holder).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if isinstance(slot, MemberDescriptorType):
                    with suppress(AttributeError):  # It is not set.
                        yield name, slot.__get__(holder)
