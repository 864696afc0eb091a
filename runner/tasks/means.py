"""A task's `Output` as named values, and their means over a validation."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from runner.errors import RunError
from runner.protocols import Output

RESERVED = frozenset(("iter", "lr", "time", "eta", "mb_qsize", "mem"))
DRAWS = 3  # of a batch's loss, which show whether the task is random
COUPLED = "the task couples its samples: their losses alone do not give the batch's"


def measure(output: Output) -> tuple[Tensor, dict[str, Any]]:
    """The total loss of `output`, and all its values detached, with the total under "loss"."""
    if not isinstance(output, Output) or not isinstance(output.losses, (dict, Mapping)) or not output.losses:
        raise RunError(
            f'The task returned {type(output).__name__} without named losses. Return runner.Output({{"loss": loss}}).'
        )
    values = {**output.losses, **output.metrics}
    for name, value in values.items():
        if name in RESERVED:
            raise RunError(f'The task reports "{name}", a name that the log uses itself. Rename it.')
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise RunError(f'The task\'s "{name}" has shape {tuple(value.shape)}. Reduce it to its mean.')
            values[name] = value.detach() if value.requires_grad else value
    total, *others = output.losses.values()
    if "loss" in values and (others or "loss" not in output.losses):
        raise RunError('The task reports "loss" beside other losses, but "loss" is the name of their total. Rename it.')
    if "loss" not in values:
        total = sum(others, total)
        values["loss"] = total.detach()
    return total, values


def adds_up(alone: float, together: Sequence[float], rounding: float) -> bool:
    """Whether the mean of single samples' losses is their batch's loss, of which `together` has several draws."""
    if not all(map(math.isfinite, [alone, *together])):
        return not (math.isfinite(alone) or math.isfinite(together[0]))
    return abs(alone - statistics.fmean(together)) <= rounding * abs(alone) + 1e-6 + 6 * statistics.stdev(together)


class Means:
    """The weighted mean of each loss and metric of a task: the evaluator of a task that has none."""

    def __init__(self, task: Callable[[nn.Module, Any], Output]) -> None:
        self.task = task
        self.batches: list[tuple[dict[str, Any], Any]] = []

    def update(self, model: nn.Module, batch: Any, samples: int) -> Output:
        output = self.task(model, batch)
        self.batches.append((measure(output)[1], samples if output.count is None else output.count))
        return output

    def state(self) -> list[tuple[dict[str, float], float]]:
        return [({k: float(v) for k, v in values.items()}, float(count)) for values, count in self.batches]

    def compute(self, states: list[Any]) -> Mapping[str, float]:
        terms = defaultdict(list)
        for values, count in (batch for state in states for batch in state):
            for name, value in values.items():
                if count:
                    terms[name].append((value * count, count))
        return {name: _sum([s for s, _ in pairs]) / _sum([n for _, n in pairs]) for name, pairs in terms.items()}


def _sum(values: list[float]) -> float:
    """An exact sum, which does not depend on how the batches fell to ranks."""
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)
