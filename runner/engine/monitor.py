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

    def observe(self, step: int, metrics: dict[str, float]) -> bool:
        """Take a validation after `step` updates; true if it is the best so far."""
        value = metric_value(metrics, self.metric)
        sign = 1 if self.mode == "max" else -1
        if math.isfinite(value) and (self.best is None or sign * value > sign * self.best):
            self.best, self.best_step, self.waited = value, step, 0
            return True
        self.waited += 1
        return False

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.waited >= self.patience

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_step": self.best_step, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
