"""Following one validation metric: its best value, and when to stop early."""

import math
from dataclasses import dataclass
from typing import Any

from runner.errors import RunError, suggestion


def metric_value(metrics: dict[str, float], name: str) -> float:
    if name not in metrics:
        raise RunError(f'This validation gave no "{name}". {suggestion(name, metrics)}')
    return metrics[name]


@dataclass
class Monitor:
    metric: str
    mode: str
    patience: int | None = None
    best: float | None = None
    best_step: int | None = None
    waited: int = 0  # validations since the best
    # The value and step of best.pt. It is the best, unless a run has gone back to where those weights were lost.
    kept: tuple[float, int] | None = None

    def observe(self, step: int, metrics: dict[str, float]) -> bool:
        """Take a validation after `step` updates; true if it is the best so far."""
        value = metric_value(metrics, self.metric)
        if self._beats(value, self.kept[0] if self.kept else None):
            self.kept = value, step
        if self._beats(value, self.best):
            self.best, self.best_step, self.waited = value, step, 0
            return True
        self.waited += 1
        return False

    def restart(self) -> None:
        self.best, self.best_step, self.waited, self.kept = None, None, 0, None

    @property
    def kept_step(self) -> int | None:
        return self.kept[1] if self.kept else None

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.waited >= self.patience

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_step": self.best_step, "waited": self.waited, "kept": self.kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({"kept": (state["best"], state["best_step"]) if state["best_step"] else None} | state)

    def _beats(self, value: float, other: float | None) -> bool:
        sign = 1 if self.mode == "max" else -1
        return math.isfinite(value) and (other is None or sign * value > sign * other)
