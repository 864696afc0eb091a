"""Why the loop stops, and the requests from outside that stop it: signals, the time limit and a sweep's pause."""

import math
import time
from collections.abc import Callable
from enum import Enum, auto

from runner.parallel.agreement import Vote
from runner.parallel.group import Group


class Stop(Enum):
    FINISHED = auto()  # also by early stopping or `run.stop`
    PAUSED = auto()  # by its sweep
    SIGNAL = auto()
    OUT_OF_TIME = auto()


class Requests:
    """Requests to stop or to save. Ranks act on a vote one step after they cast it, so that none waits for it."""

    def __init__(
        self,
        group: Group,
        stop_signal: Callable[[], int],
        every_minutes: float | None,
        deadline: float = math.inf,
        pause_at: int | None = None,
    ) -> None:
        """`every_minutes` is the time between saves, `deadline` is by `time.monotonic`, and `pause_at` is a step."""
        self.group, self.stop_signal, self.deadline = group, stop_signal, deadline
        self.pause_at = math.inf if pause_at is None else pause_at
        self.interval = every_minutes * 60 if every_minutes else math.inf
        self.next_save = time.monotonic() + self.interval
        self.signal = 0  # the number of the one that stops the run
        self._result: Callable[[], Vote] = Vote

    def check(self, steps_done: int) -> tuple[Stop | None, bool]:
        """Why to stop now, if at all, and whether a timed save is due. All ranks get the same answer."""
        now = time.monotonic()
        self.signal, out_of_time = self.stop_signal(), now >= self.deadline
        if save_due := now >= self.next_save and self.group.leader:
            self.next_save = now + self.interval
        if self.group.size > 1:
            agreed = self._result()
            self._result = self.group.vote(Vote(signal=self.signal, out_of_time=out_of_time, save_due=save_due))
            self.signal, out_of_time, save_due = agreed.signal, bool(agreed.out_of_time), bool(agreed.save_due)
        if steps_done >= self.pause_at:
            return Stop.PAUSED, save_due
        return Stop.SIGNAL if self.signal else Stop.OUT_OF_TIME if out_of_time else None, save_due

    def finish(self) -> None:
        """Wait for the last vote, so that no rank leaves with one under way."""
        self._result()
