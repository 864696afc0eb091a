"""What the loop asks of a task. docs/extending.md describes the optional methods."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn


@dataclass
class Output:
    """What a task makes of one batch."""

    losses: Mapping[str, Tensor]  # means, which the loop sums
    metrics: Mapping[str, Tensor | float] = field(default_factory=dict)
    count: Tensor | int | None = None  # what the means are taken over; None: the batch's samples


class Task(Protocol):
    def __call__(self, model: nn.Module, batch: Any) -> Output: ...


class Evaluator(Protocol):
    """Collects one rank's share of a validation. A task makes a new one in `evaluator()`."""

    def update(self, model: nn.Module, batch: Any, samples: int) -> None: ...

    def state(self) -> Any:
        """What was collected, as plain data."""

    def compute(self, states: list[Any]) -> Mapping[str, float]:
        """The metrics, from every rank's state."""


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...
