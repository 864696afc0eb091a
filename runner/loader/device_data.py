"""Telling whether a data set or its collate function works on an accelerator, as a forked worker must not."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import IterableDataset

from runner.loader.order import Order
from runner.loader.source import Source
from runner.system.devices import CPU, accelerator, map_tensors
from runner.system.internals import tree_leaves
from runner.system.seeding import random_state_kept


def uses_a_device(source: Source) -> bool:
    """Tries one batch. It has two samples, because a collate function may mix samples."""
    if accelerator() is None:
        return False
    watch, dataset = _Watch(), source.dataset
    # Training reports a sample that fails, with its step.
    with random_state_kept(CPU), watch, suppress(Exception):
        if isinstance(dataset, IterableDataset):
            dataset = dataset.first(2, source.order.seed)  # type: ignore[attr-defined]
        trial = Source(dataset, Order(len(dataset), 2, shuffle=False), source.collate, seeded_as=source.seeded_as)
        map_tensors(watch.note, trial[0].parts)
    return watch.seen


class _Watch(TorchFunctionMode):
    seen = False

    def note(self, value: object) -> None:
        self.seen = self.seen or (isinstance(value, Tensor) and not (value.is_cpu or value.is_meta))

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for leaf in tree_leaves((args, kwargs, result)):
            self.note(leaf)
        return result
