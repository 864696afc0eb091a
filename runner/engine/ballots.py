"""A vote of all ranks after each step. Its result comes one step later, so that no rank waits for it."""

import mmap
import tempfile
from contextlib import ExitStack, suppress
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
    memory = _shared_memory(group, 4 * group.size) if group.device.type == "cpu" else None
    return Collective() if memory is None else InSharedMemory(group, memory)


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


def _shared_memory(group: Group, size: int) -> mmap.mmap | None:
    """Zeros that every rank sees, or None on all of them if one cannot."""
    if group.ranks_on_host != group.size:
        return None
    name = memory = None
    with ExitStack() as until_all_have_it:
        with suppress(OSError):
            if group.leader:
                file = until_all_have_it.enter_context(tempfile.NamedTemporaryFile(prefix="runner-", buffering=0))
                name = file.name if file.write(bytes(size)) == size else None
        if name := group.gather(name)[0]:
            with suppress(OSError), open(name, "r+b") as shared:
                memory = mmap.mmap(shared.fileno(), size)
        return memory if all(group.gather(memory is not None)) else None
