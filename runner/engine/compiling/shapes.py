"""Choosing compiled code: kernels for each shape where there are few and for any shape otherwise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.parallel.gathering import pass_limit
from runner.system.internals import tree_leaves

_MOST_BATCH_SIZES = 4  # the uneven passes of a full batch, and of an epoch's last


class ByShape:
    """Left to itself, torch turns to kernels for any size once it has seen two. Which a step gets would then depend on
    where the process began, and so would its bits. They are kept for samples that differ in shape.
    """

    def __init__(self, fixed: Callable[..., Any], flexible: Callable[..., Any]) -> None:
        self.fixed, self.flexible = fixed, flexible
        self.seen: set[tuple[torch.Size, ...]] = set()
        self.varies, self.limit = False, 0

    def forget(self) -> None:
        self.seen, self.varies = set(), False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.limit != pass_limit():  # A resume never sees the sizes that `accumulate=auto` has given up.
            self.limit = pass_limit()
            self.forget()
        if not self.varies:
            shapes = shapes_of((*args, *kwargs.values()))
            if shapes in self.seen:
                return self.fixed(*args, **kwargs)
            self.seen.add(shapes)
            samples = {tuple(shape[1:] for shape in each) for each in self.seen}
            self.varies = len(samples) > 1 or len(self.seen) > _MOST_BATCH_SIZES
        return (self.flexible if self.varies else self.fixed)(*args, **kwargs)


def shapes_of(values: tuple[Any, ...] | list[Any]) -> tuple[torch.Size, ...]:
    """`tree_leaves` alone would take a tenth of a small model's step."""
    found: tuple[torch.Size, ...] = ()
    for value in values:
        if isinstance(value, Tensor):
            found += (value.shape,)
        elif type(value) in (list, tuple):
            found += shapes_of(value)
        elif value is not None:
            found += tuple(leaf.shape for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
    return found
