"""The one way in which ranks agree: each casts a `Vote`, and all get the largest value of each of its fields."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from runner.errors import RunError

_channels: list[dist.ProcessGroup] = []


class FailedElsewhere(RunError):
    """Another rank has failed, and reports why."""


class Vote(NamedTuple):
    """Every vote has all fields, so a rank that fails can answer whichever vote the others cast next."""

    failed: int = 0
    out_of_memory: int = 0
    stop_called: int = 0  # by users' code, with `run.stop`
    signal: int = 0
    out_of_time: int = 0
    save_due: int = 0
    steps_to_next: int = 0  # until the ranks next vote on stopping and saving


@contextmanager
def own_channel(timeout: timedelta) -> Iterator[None]:
    """Keep votes apart from other collectives, in which the others may be waiting for a rank that has failed."""
    channel = dist.new_group(backend="gloo", timeout=timeout)
    assert isinstance(channel, dist.ProcessGroup)
    _channels.append(channel)
    try:
        yield
    finally:
        _channels.pop()


def cast(vote: Vote, timeout: timedelta | None = None) -> Callable[[], Vote]:
    """Send this rank's vote. The function that this returns waits for the result."""
    values, options = torch.tensor(vote, dtype=torch.uint8), dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
    if timeout:
        options.timeout = timeout
    channel = _channels[-1] if _channels else dist.group.WORLD
    assert channel
    work = channel.allreduce([values], options)

    def result() -> Vote:
        work.wait()
        return Vote(*values.tolist())

    return result
