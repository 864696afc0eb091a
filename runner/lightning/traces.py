"""Undoing what a step leaves in a module's attributes, for the steps that must not count: trials and fillers."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from runner.introspection.state.holders import is_plain_tensor

_NOT_STATE = {*vars(nn.Module()), "_trainer", "_current_fx_name"}
_CONTAINERS = (list, dict, set, deque)
_MOST_SEARCHED = 1000  # entries of a container
_LARGEST = 2**24  # elements of a tensor. A larger one is data, which no step changes in place.
Undo = Callable[[], object]


def remember(module: nn.Module, only_collected: bool = False) -> Undo:
    """Returns a function that puts the attributes of `module` and its layers back as they are now.

    `only_collected`: only torchmetrics objects and containers, so that counters stay in step with the other ranks'.
    """
    undos: list[Undo] = []
    for layer in module.modules():
        attributes = {name: value for name, value in vars(layer).items() if name not in _NOT_STATE}
        is_whole = not only_collected or is_metric(layer)
        if is_whole:
            undos.append(partial(_set_attributes, layer, attributes))
        for name, value in attributes.items():
            if is_whole or isinstance(value, _CONTAINERS):
                undos += [partial(vars(layer).__setitem__, name, value), *_contents(value, 3)]
    return lambda: [undo() for undo in undos]


@contextmanager
def without_trace(module: nn.Module, only_collected: bool = False) -> Iterator[None]:
    undo = remember(module, only_collected)
    try:
        yield
    finally:
        undo()


def is_metric(layer: object) -> bool:
    return any(kind.__module__.startswith("torchmetrics.") for kind in type(layer).__mro__)


def _set_attributes(layer: nn.Module, attributes: dict[str, object]) -> None:
    for name in vars(layer).keys() - attributes.keys() - _NOT_STATE:
        del vars(layer)[name]


def _contents(value: object, depth: int) -> Iterator[Undo]:
    if isinstance(value, Tensor):
        if is_plain_tensor(value) and value.numel() <= _LARGEST and not (value.requires_grad or value.is_sparse):
            yield partial(_set_data, value, value.clone())
    elif isinstance(value, _CONTAINERS):
        yield partial(_refill, value, dict(value) if isinstance(value, dict) else list(value))
        if depth and len(value) <= _MOST_SEARCHED:
            for entry in value.values() if isinstance(value, dict) else value:
                yield from _contents(entry, depth - 1)


def _set_data(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape == values.shape and not tensor.equal(values):
        tensor.data.copy_(values)  # Through `data`, so that a graph which has saved the tensor stays valid.


def _refill(container: Any, entries: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(entries)
