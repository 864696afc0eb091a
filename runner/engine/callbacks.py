"""Users' callbacks."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from runner.clock import Clock
from runner.distributed import Group
from runner.errors import ConfigError

METHODS = ("at_start", "after_step", "after_validation", "at_end")


@dataclass
class Run:
    """The run in progress, as each method of a callback receives it."""

    model: nn.Module
    optimizer: Optimizer
    clock: Clock
    group: Group
    directory: Path
    step: int = 0  # updates done
    metrics: dict[str, float] = field(default_factory=dict)  # of the latest validation

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "metrics": self.metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.metrics = state["step"], state["metrics"]


class Callbacks:
    def __init__(self, named: dict[str, Any]) -> None:
        for name, callback in named.items():
            if not any(hasattr(callback, method) for method in METHODS):
                raise ConfigError(
                    f"callbacks.{name}: {type(callback).__name__} would never be called. "
                    f"Give it one of these methods: {', '.join(METHODS)}."
                )
        self.named = named
        self._methods = {m: [getattr(c, m) for c in named.values() if hasattr(c, m)] for m in METHODS}

    def call(self, method: str, run: Run) -> None:
        for bound in self._methods[method]:
            bound(run)
