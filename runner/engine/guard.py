"""`guard`: leaving out the update of a step whose loss is not finite, or is far above the recent ones."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from runner.config.settings import GuardSettings
from runner.introspection.layer_summary import remember_buffers
from runner.parallel.group import Group
from runner.stats.training import Measured

WINDOW = 100  # steps that a spike is measured against
_FEWEST = 20  # before which nothing is a spike
_LEAST_DEVIATION = 1e-3  # of the mean, so that a loss which stands still may move again


class Guard:
    def __init__(self, settings: GuardSettings, model: nn.Module, group: Group, batch_size: int) -> None:
        self.settings, self.model, self.group, self.batch_size = settings, model, group, batch_size
        self.recent: dict[str, deque[float]] = {}  # the losses of each update's pass
        self.skipped = 0
        self.streaks: dict[str, int] = {}  # how many of each update's latest passes were left out in a row
        self.left_out = False  # of the latest step
        self.loss, self.reason = 0.0, ""  # of the latest step that was left out
        self._restore_buffers: Callable[[], None] = lambda: None

    def before_passes(self) -> None:
        self._restore_buffers = remember_buffers(self.model)

    def rejects(
        self, passes: Sequence[Measured], samples: int, grad_norm: Callable[[], float] | None, update: str = ""
    ) -> bool:
        """Whether to leave the update out, the same on every rank. If so, the buffers are as they were before."""
        recent = self.recent.setdefault(update, deque(maxlen=WINDOW))
        sums = [(float(values["loss"]) * float(count), float(count)) for values, count in passes if count]
        terms = [term for share in self.group.gather(sums) for term in share]
        count = sum(count for _, count in terms)
        loss = sum(total for total, _ in terms) / count if count else 0.0
        if not math.isfinite(loss):
            reason = f"the loss is {loss}" if self.settings.nonfinite == "skip" else None
        elif self.settings.nonfinite == "skip" and grad_norm and not math.isfinite(grad_norm()):
            reason = "the gradient is not finite"
        else:
            reason = self._spike(loss, samples, recent)
        if reason is None:
            recent.extend([loss] if count and math.isfinite(loss) else [])
            self.streaks[update] = 0
            return False
        self.loss, self.reason = loss, reason + (f" in {update}" if update else "")
        self.skipped, self.streaks[update], self.left_out = self.skipped + 1, self.streaks.get(update, 0) + 1, True
        self._restore_buffers()
        return True

    @property
    def in_a_row(self) -> int:
        """Counted for each update, so that neither idle steps nor another update's successes end a streak."""
        return max(self.streaks.values(), default=0)

    def state_dict(self) -> dict[str, Any]:
        recent = {update: list(losses) for update, losses in self.recent.items()}
        return {"recent": recent, "skipped": self.skipped, "streaks": self.streaks, "left_out": self.left_out}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent = {update: deque(losses, maxlen=WINDOW) for update, losses in state["recent"].items()}
        in_a_row = state.get("in_a_row", 0)  # Up to format 3, all updates shared one count.
        self.skipped, self.streaks = state["skipped"], dict(state.get("streaks", dict.fromkeys(self.recent, in_a_row)))
        self.left_out = state.get("left_out", in_a_row > 0)

    def _spike(self, loss: float, samples: int, recent: Sequence[float]) -> str | None:
        if self.settings.spike is None or len(recent) < _FEWEST:
            return None
        mean = statistics.fmean(recent)
        deviation = math.sqrt(statistics.fmean([(value - mean) ** 2 for value in recent]))
        # An epoch's short last batch scatters more, by the root of how much smaller it is.
        deviation = max(deviation, _LEAST_DEVIATION * abs(mean), 1e-12) * math.sqrt(self.batch_size / samples)
        above = (loss - mean) / deviation
        return (
            f"the loss of {loss:.4g} is {above:.3g} standard deviations above the mean"
            if above > self.settings.spike
            else None
        )
