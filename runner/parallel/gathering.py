"""`run.gather`: every rank's rows as one tensor that gradients flow back through."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from runner.errors import ConfigError, RunError
from runner.parallel.group import Group

_in_filler = ContextVar("in_filler", default=False)
_in_slice = ContextVar("in_slice", default=False)
_is_unsplit = ContextVar("is_unsplit", default=False)
_pass_limit = ContextVar("pass_limit", default=0)


def filler_pass() -> AbstractContextManager[None]:
    """This rank has no sample left in the batch, and runs on a stand-in only to keep in step with the others."""
    return _marked(_in_filler)


def slice_pass() -> AbstractContextManager[None]:
    return _marked(_in_slice)


def unsplit_pass() -> AbstractContextManager[None]:
    """Every rank has the whole batch, so there is nothing to gather."""
    return _marked(_is_unsplit)


def fitting_pass(limit: int = 1) -> AbstractContextManager[None]:
    """Under `trainer.accumulate=auto`, passes of up to `limit` samples, which may run out of memory on one rank."""
    return _marked(_pass_limit, limit)


def pass_limit() -> int:
    """The `limit` of the `fitting_pass` that is running, or 0."""
    return _pass_limit.get()


@contextmanager
def _marked(flag: ContextVar[Any], value: int = True) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


def in_filler() -> bool:
    return _in_filler.get()


def gather_rows(tensor: Tensor, group: Group) -> Tensor:
    if _in_slice.get():
        raise ConfigError(
            "trainer.slices: a rank runs its slices one after another, so run.gather in a task or an evaluator cannot "
            "see the other slices' rows. Set trainer.slices=null."
        )
    if pass_limit():
        raise ConfigError(
            "trainer.accumulate=auto may cut a batch into passes, and run.gather in a task or an evaluator needs all "
            "ranks' rows at once. Set trainer.accumulate=1."
        )
    rows = tensor if tensor.ndim else tensor[None]
    if group.size == 1 or _is_unsplit.get():
        return rows
    rows = rows[:0] if in_filler() else rows
    shapes = group.gather(tuple(rows.shape))
    if len({shape[1:] for shape in shapes}) > 1:
        raise RunError(f"run.gather: the ranks' shapes {shapes} differ in more than their rows. Pad them alike.")
    return _Gather.apply(rows, [shape[0] for shape in shapes], group)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, counts: list[int], group: Group) -> Tensor:
        context.counts, context.group = counts, group
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        return torch.cat([share[:count] for share, count in zip(group.stack(padded), counts, strict=True)])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # Each rank's loss depends on this rank's rows.
        total = context.group.sum(gradient.clone(memory_format=torch.contiguous_format))
        return total.split(context.counts)[context.group.rank], None, None
