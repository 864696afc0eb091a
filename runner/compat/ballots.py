"""The released votes after each step, which `runner.parallel.agreement` has superseded."""

import mmap
from typing import Any, Protocol

import torch
import torch.distributed as dist

from runner.parallel.group import Group

Vote = tuple[int, int]  # two numbers below 256; the largest of each wins


class Ballot(Protocol):
    def cast(self, vote: Vote) -> Vote:
        """Cast this step's vote, and return the result of the step before."""

    def finish(self) -> None: ...


def open_ballot(group: Group) -> Ballot:
    """Every rank must call this."""
    return Collective()


class Collective:
    def __init__(self) -> None:
        self.votes = torch.zeros(2, dtype=torch.int64)
        self.pending: Any = None

    def cast(self, vote: Vote) -> Vote:
        self.finish()
        first, second = self.votes.tolist()
        self.votes = torch.tensor(vote)
        self.pending = dist.all_reduce(self.votes, dist.ReduceOp.MAX, async_op=True)
        return first, second

    def finish(self) -> None:
        if self.pending is not None:
            self.pending.wait()
            self.pending = None


class InSharedMemory:
    """For CPU ranks, where a collective takes its time from the very cores that train.

    It needs no lock. On a CPU no rank leaves a step before all have entered it, so the votes of the step before are
    complete, and those of two steps before have been read. Two rows of votes therefore take turns.
    """

    def __init__(self, group: Group, memory: mmap.mmap) -> None:
        width, rows = 2 * group.size, memoryview(memory)
        self.own = slice(2 * group.rank, 2 * group.rank + 2)
        self.current, self.previous = rows[:width], rows[width:]

    def cast(self, vote: Vote) -> Vote:
        self.current, self.previous = self.previous, self.current
        self.current[self.own] = bytes(vote)
        return max(self.previous[0::2]), max(self.previous[1::2])

    def finish(self) -> None:
        pass
