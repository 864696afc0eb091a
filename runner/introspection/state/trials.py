"""Undoing what a trial pass has changed in attributes, so that training begins as it would in a plain loop."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from runner.introspection.state.holders import (
    STATE,
    Container,
    Key,
    assign,
    is_holder,
    is_outside,
    is_plain_tensor,
    members,
    refill,
)
from runner.system.seeding import Generator, generator_state, set_generator_state

Array = TypeVar("Array", Tensor, np.ndarray)
_MOST_BYTES = 256 * 2**20  # More is likely a teacher's weights, which a trial does not change.
_MOST_SEARCHED = 1000  # entries of a container
_watched: ContextVar[tuple[Iterable[object], Iterable[object]] | None] = ContextVar("watched", default=None)


@contextmanager
def trials_undone(tasks: Iterable[object], ignored: Iterable[object] = ()) -> Iterator[None]:
    """Only inside does `remember_attributes` act. It covers the `tasks` too, and nothing in `ignored`."""
    token = _watched.set((tasks, ignored))
    try:
        yield
    finally:
        _watched.reset(token)


def remember_attributes(model: nn.Module) -> Callable[[], None]:
    """Returns a function that puts the attributes back as they are now."""
    if (watched := _watched.get()) is None:
        return lambda: None
    parameters = list(map(id, model.parameters()))
    lazy = (layer for layer in model.modules() if isinstance(layer, LazyModuleMixin))  # They learn their sizes.
    memory = _Memory({*parameters, *map(id, [*model.buffers(), *lazy, *watched[1]])})
    for holder in (model, *watched[0]):
        memory.add(holder)

    def restore() -> None:
        # A model that makes a layer in its first pass must not forget that, or it would make another.
        if list(map(id, model.parameters())) == parameters:
            for undo in memory.undo:
                undo()

    return restore


class _Memory:
    def __init__(self, seen: set[int]) -> None:
        self.seen, self.bytes = seen, 0
        self.undo: list[Callable[[], object]] = []

    def add(self, value: object) -> None:
        if id(value) in self.seen:
            return
        self.seen.add(id(value))
        if isinstance(value, Tensor | np.ndarray):
            self._add_array(value)
        elif isinstance(value, Generator) and not is_outside(value):
            self.undo.append(partial(set_generator_state, value, generator_state(value)))
        elif isinstance(value, Container):
            if isinstance(value, list | dict | set | deque):
                self.undo.append(partial(_put_entries, value, _entries(value)))
            if len(value) <= _MOST_SEARCHED:
                for entry in value.values() if isinstance(value, dict) else value:
                    self.add(entry)
        elif is_holder(value):
            held = members(value)
            self.undo.append(partial(_put_members, value, held))
            for member in held.values():
                self.add(member)

    def _add_array(self, array: Tensor | np.ndarray) -> None:
        if isinstance(array, Tensor) and not (is_plain_tensor(array) and array.layout == torch.strided):
            return
        if self.bytes + array.nbytes <= _MOST_BYTES:
            self.bytes += array.nbytes
            if isinstance(array, Tensor):
                self.undo.append(partial(_put_values, array.data, array.detach().clone()))
            else:
                self.undo.append(partial(_put_values, array, array.copy()))


def _put_values(array: Array, copy: Array) -> None:
    if (array != copy).any():  # An unchanged one may be read-only.
        array[...] = copy


def _entries(container: Container) -> list[object]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _put_entries(container: Container, entries: list[object]) -> None:
    if list(map(id, _entries(container))) != list(map(id, entries)):
        refill(container, zip(entries[::2], entries[1::2], strict=True) if isinstance(container, dict) else entries)


def _put_members(holder: object, held: Mapping[Key, object]) -> None:
    now = members(holder)
    for name in now.keys() - held.keys():
        with suppress(AttributeError):  # as for a closure's variable
            delattr(holder, str(name))
    for name, value in held.items():
        if name != STATE and (name not in now or now[name] is not value):
            assign(holder, name, value)
