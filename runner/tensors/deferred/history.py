"""The operations that made a tensor's values, and doing them again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from runner.system.internals import dispatch_modes_off, tree_leaves, tree_map_only


@dataclass(frozen=True)
class Layout:
    """Where a tensor lies in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def over(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(
            storage, self.offset, self.shape, self.stride
        )


@dataclass(eq=False)
class Version:
    """What a storage held between two writes."""

    size: int  # in bytes
    operation: "Operation | None" = None  # None: nothing has been written


@dataclass(frozen=True)
class Operand:
    version: Version
    layout: Layout


@dataclass(frozen=True)
class Draw:
    generator: torch.Generator
    state: Tensor


@dataclass(eq=False)
class Operation:
    """One operation, with an `Operand` for each deferred tensor among its arguments and a copy of any other."""

    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
    draw: Draw | None = None
    written: dict[Version, Version] = field(default_factory=dict)  # in place: before -> after
    made: dict[int, Version] = field(default_factory=dict)  # by the place among the results
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    number: int = field(default_factory=count().__next__)

    def needs(self) -> list[Version]:
        return [leaf.version for leaf in tree_leaves(self.arguments) if isinstance(leaf, Operand)]

    def redo(self, storages: dict[Version, UntypedStorage]) -> None:
        storages |= {version: UntypedStorage(version.size) for version in self.needs() if version not in storages}
        args, kwargs = tree_map_only(Operand, lambda o: o.layout.over(storages[o.version]), self.arguments)
        with self._as_it_was():
            results = tree_leaves(self.function(*args, **kwargs))
        storages |= {after: storages.pop(before) for before, after in self.written.items()}
        storages |= {version: results[place].untyped_storage() for place, version in self.made.items()}

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        generator = self.draw.generator if self.draw else torch.default_generator
        dtype, state = torch.get_default_dtype(), generator.get_state()
        torch.set_default_dtype(self.default_dtype)
        generator.set_state(self.draw.state if self.draw else state)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)
            generator.set_state(state)


def replay(wanted: Version) -> UntypedStorage:
    """Redo the operations that lead to `wanted` in their first order, holding each storage only until its last use."""
    operations, waiting = set[Operation](), [wanted]
    while waiting:
        if (operation := waiting.pop().operation) and operation not in operations:
            operations.add(operation)
            waiting += operation.needs()
    ordered = sorted(operations, key=lambda operation: operation.number)
    last_use = {version: operation.number for operation in ordered for version in operation.needs()}
    storages: dict[Version, UntypedStorage] = {}
    with dispatch_modes_off(), torch.autocast("cpu", enabled=False):
        for operation in ordered:
            operation.redo(storages)
            storages = {v: s for v, s in storages.items() if v is wanted or last_use.get(v, -1) > operation.number}
    return storages[wanted] if wanted.operation else UntypedStorage(wanted.size)
