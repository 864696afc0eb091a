"""Letting all ranks agree on when to stop and when a timed checkpoint is due."""

import math
import time
from collections.abc import Callable

from runner.engine.ballots import open_ballot
from runner.parallel.group import Group

OUT_OF_TIME = 255  # no signal's number
PAUSED = 254  # nor is this


class Control:
    def __init__(
        self, group: Group, stop_signal: Callable[[], int], every_minutes: float | None, deadline: float = math.inf
    ) -> None:
        """`deadline`: by `time.monotonic`, when to stop with `OUT_OF_TIME` for a signal."""
        self.group, self.stop_signal, self.deadline = group, stop_signal, deadline
        self.interval = every_minutes * 60 if every_minutes else math.inf
        self.due = time.monotonic() + self.interval
        self.ballot = open_ballot(group) if group.size > 1 else None

    def poll(self) -> tuple[int, bool]:
        """The signal to stop for (or 0), and whether to save; the same on every rank."""
        now = time.monotonic()
        signal = self.stop_signal() or (OUT_OF_TIME if now >= self.deadline else 0)
        timed = self.group.leader and now >= self.due
        if timed:
            self.due = time.monotonic() + self.interval
        if self.ballot is None:
            return signal, timed
        signal, save = self.ballot.cast((signal, timed))
        return signal, bool(save)

    def finish(self) -> None:
        if self.ballot:
            self.ballot.finish()
