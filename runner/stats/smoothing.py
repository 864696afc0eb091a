"""Smoothed values and the step timer."""

import statistics
import time
from collections import deque
from typing import Any


class SmoothedValue:
    """A series seen through its latest `window` values and its overall mean, in bounded memory."""

    def __init__(self, window: int = 20) -> None:
        self.values: deque[float] = deque(maxlen=window)
        self.total = 0.0
        self.count = 0

    def add(self, value: float) -> None:
        """Append a value to the series."""
        self.values.append(value)
        self.total += value
        self.count += 1

    @property
    def median(self) -> float:
        """The median of the latest `window` values."""
        return statistics.median(self.values)

    @property
    def mean(self) -> float:
        """The mean of the latest `window` values."""
        return statistics.fmean(self.values)

    @property
    def global_mean(self) -> float:
        """The mean of all values so far."""
        return self.total / self.count

    def state_dict(self) -> dict[str, Any]:
        return {"values": list(self.values), "total": self.total, "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.values = deque(state["values"], maxlen=self.values.maxlen)
        self.total, self.count = state["total"], state["count"]


class Timer:
    """The mean time of a step. A process's first lap, which pays for warming up, counts only until the next."""

    def __init__(self) -> None:
        self.seconds, self.steps = 0.0, 0
        self.first: float | None = None
        self._earlier: float | None = 0.0  # the seconds of earlier processes; None if they kept no count
        self._began: float | None = None
        self.start()

    def start_run(self) -> None:
        """This process is about to take its first step."""
        self.start()
        self._began = self._started

    @property
    def total(self) -> float | None:
        """The seconds since the run's first step, with validation and saving, but not the time between processes."""
        if self._earlier is None or self._began is None:
            return self._earlier
        return self._earlier + time.perf_counter() - self._began

    def start(self) -> None:
        """Begin a lap; the time since the last one ended is not counted."""
        self._started = time.perf_counter()

    def lap(self, steps: int) -> float:
        began, self._started = self._started, time.perf_counter()
        elapsed = self._started - began
        if self.first is None:
            self.first = elapsed / steps
        else:
            self.seconds += elapsed
            self.steps += steps
        return elapsed

    @property
    def mean(self) -> float:
        return self.seconds / self.steps if self.steps else self.first or 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "steps": self.steps, "total": self.total}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seconds, self.steps, self._earlier = state["seconds"], state["steps"], state.get("total")


def clock_time(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
