"""Keeping a pass in which nothing counts, such as one whose labels are all ignored, out of the gradient."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node


def is_empty(loss: Tensor, count: Tensor | float) -> Tensor:
    """A mean over nothing is NaN, and so is its gradient times 0."""
    return (~loss.isfinite() & (count == 0)).reshape(())


@contextmanager
def no_gradient_if_empty(loss: Tensor, count: Tensor | float) -> Iterator[None]:
    """Around the backward pass, which must still run, for the other ranks. The host does not wait for the device."""
    if ((not isinstance(count, Tensor) or count.is_cpu) and count != 0) or (loss.is_cpu and loss.isfinite()):
        yield
        return
    empty = is_empty(loss.detach(), count)

    def masked(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(g if g is None or g.is_sparse else torch.where(empty, 0, g) for g in gradients)

    hooks = [node.register_prehook(masked) for node in _exits(loss)]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _exits(loss: Tensor) -> Iterator[Node]:
    """Where gradients leave the graph: parameters, sparse embeddings, and Python code, which may send them on."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if not node.next_functions or isinstance(node, BackwardCFunction) or node.name().startswith("Embedding"):
                yield node
