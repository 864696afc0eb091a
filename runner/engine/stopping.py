"""Why the loop stops, and the requests from outside that stop it: signals, limits and a sweep's pause."""

import math
import time
from collections.abc import Callable
from enum import Enum, auto

from runner.parallel.agreement import Vote
from runner.parallel.group import Group

_SECONDS_BETWEEN_VOTES = 0.25


class Stop(Enum):
    FINISHED = auto()  # also by early stopping or `run.stop`
    PAUSED = auto()  # by its sweep
    SIGNAL = auto()
    OUT_OF_TIME = auto()
    AT_STEP = auto()  # by `trainer.stop_at`


class Requests:
    """Requests to stop or to save. Ranks act on a vote one step after they cast it, so that none waits for it."""

    def __init__(
        self,
        group: Group,
        stop_signal: Callable[[], int],
        every_minutes: float | None,
        deadline: float = math.inf,
        pause_at: int | None = None,
        every_step: bool = True,
        stop_at: int | None = None,
    ) -> None:
        """`every_minutes` is the time between saves, and `deadline` is by `time.monotonic`. The `_at` are steps.

        Without `every_step`, ranks whose steps are short vote only now and then, since a vote would slow those.
        """
        self.group, self.stop_signal, self.deadline, self.stop_at = group, stop_signal, deadline, stop_at
        self.pause_at = math.inf if pause_at is None else pause_at
        self.interval = every_minutes * 60 if every_minutes else math.inf
        self.next_save = time.monotonic() + self.interval
        self.signal = 0  # the number of the one that stops the run
        self.every_step, self._next_vote, self._last_vote = every_step, 0, (0, -math.inf)
        self._result: Callable[[], Vote] = Vote

    def check(self, steps_done: int) -> tuple[Stop | None, bool]:
        """Why to stop now, if at all, and whether a timed save is due. All ranks get the same answer."""
        if self.group.size == 1:
            agreed = self._own_vote(steps_done)
        else:
            agreed, self._result = self._result(), Vote
            if agreed.steps_to_next:
                self._next_vote = steps_done - 1 + agreed.steps_to_next
            if steps_done >= self._next_vote:
                self._result = self.group.vote(self._own_vote(steps_done))
        self.signal, save_due = agreed.signal, bool(agreed.save_due)
        if steps_done == self.stop_at:  # First, because after any other stop the run may be resumed unasked.
            return Stop.AT_STEP, save_due
        if steps_done >= self.pause_at:
            return Stop.PAUSED, save_due
        return Stop.SIGNAL if agreed.signal else Stop.OUT_OF_TIME if agreed.out_of_time else None, save_due

    def _own_vote(self, steps_done: int) -> Vote:
        now, steps = time.monotonic(), 1
        if save_due := now >= self.next_save and self.group.leader:
            self.next_save = now + self.interval
        if not self.every_step and self.group.size > 1:
            (step, then), self._last_vote = self._last_vote, (steps_done, now)
            steps = min(max(int(_SECONDS_BETWEEN_VOTES * (steps_done - step) / (now - then)), 1), 255)
        return Vote(signal=self.stop_signal(), out_of_time=now >= self.deadline, save_due=save_due, steps_to_next=steps)

    def finish(self) -> None:
        """Wait for the last vote, so that no rank leaves with one under way."""
        self._result()
