"""Letting all ranks agree on when to stop and when a timed checkpoint is due."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from runner.distributed import Group


class Control:
    def __init__(self, group: Group, stop_signal: Callable[[], int], every_minutes: float | None) -> None:
        self.group, self.stop_signal = group, stop_signal
        self.interval = every_minutes * 60 if every_minutes else math.inf
        self.due = time.monotonic() + self.interval
        self._votes = torch.zeros(2, dtype=torch.int64)
        self._vote: Any = None

    def poll(self) -> tuple[int, bool]:
        """The signal to stop for (or 0), and whether to save; the same on every rank."""
        signal, timed = self.stop_signal(), self.group.leader and time.monotonic() >= self.due
        if timed:
            self.due = time.monotonic() + self.interval
        if self.group.size == 1:
            return signal, timed
        # The vote runs beside the next step and is read after it, so no rank waits for it.
        self.finish()
        agreed_signal, agreed_timed = self._votes.tolist()
        self._votes = torch.tensor([signal, timed])
        self._vote = dist.all_reduce(self._votes, dist.ReduceOp.MAX, async_op=True)
        return agreed_signal, bool(agreed_timed)

    def finish(self) -> None:
        if self._vote is not None:
            self._vote.wait()
            self._vote = None
