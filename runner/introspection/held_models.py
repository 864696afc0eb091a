"""Finding the model inside a dataset."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import FunctionType

from torch import nn
from torch.utils.data import Dataset

from runner.introspection.members import held

_DEPTH = 5
_MOST_ENTRIES = 16  # of a list or a map, which may hold the data


def held_modules(dataset: object) -> list[nn.Module]:
    """The modules that a dataset holds, or that the methods which read it name as globals."""
    seen: dict[int, object] = {}

    def search(value: object, depth: int) -> Iterator[nn.Module]:
        if id(value) in seen:
            return
        seen[id(value)] = value
        if isinstance(value, nn.Module):
            yield value
        elif isinstance(value, type):
            return
        elif inspect.ismethod(value):
            yield from search(value.__self__, depth)
        elif depth and inspect.isfunction(value):
            for child in _named_by(value):
                yield from search(child, depth - 1)
        elif depth:
            if isinstance(value, Dataset) or value is dataset:
                reads = (getattr(type(value), name, None) for name in ("__getitem__", "__iter__"))
                children = [*getattr(value, "__dict__", {}).values(), *filter(inspect.isfunction, reads)]
            else:
                most = _MOST_ENTRIES if isinstance(value, list | tuple | dict) else None
                children = [child for _, child in islice(held(value), most)]
            for child in children:
                yield from search(child, depth - 1)

    return list(search(dataset, _DEPTH))


def _named_by(function: FunctionType) -> Iterator[object]:
    """`inspect.getclosurevars` would take the attribute in `self.model` for a global of that name."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is not set yet.
            yield cell.cell_contents
    for instruction in dis.get_instructions(function):
        if instruction.opname == "LOAD_GLOBAL":
            yield function.__globals__.get(instruction.argval)


def holds_weights(dataset: object, model: nn.Module) -> bool:
    """Whether a dataset holds the model, or a part of it that has parameters."""
    own = set(map(id, model.parameters()))
    return any(id(parameter) in own for module in held_modules(dataset) for parameter in module.parameters())
