"""Validation in which each sample counts once, however many ranks share it."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runner.distributed import Group
from runner.engine.protocols import Evaluator, Output, Task
from runner.engine.step import autocast
from runner.engine.unit import Unit, measure
from runner.loader.source import Loader
from runner.seeding import Stream, derive, reseed


class Means:
    """The weighted mean of each loss and metric of a task: the evaluator of a task that has none."""

    def __init__(self, task: Callable[[nn.Module, Any], Output]) -> None:
        self.task = task
        self.batches: list[tuple[dict[str, Any], Any]] = []

    def update(self, model: nn.Module, batch: Any, samples: int) -> None:
        output = self.task(model, batch)
        self.batches.append((measure(output)[1], samples if output.count is None else output.count))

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


def new_evaluator(task: Task) -> Evaluator:
    return task.evaluator() if hasattr(task, "evaluator") else Means(task)


def named(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {f"val/{name.removeprefix('val/')}": float(value) for name, value in sorted(metrics.items())}


class Validator:
    def __init__(
        self, unit: Unit, task: Task, loader: Loader, batches: int, group: Group, seed: int, precision: str
    ) -> None:
        self.unit, self.task, self.loader, self.batches = unit, task, loader, batches
        self.group, self.seed, self.precision = group, seed, precision
        self.position = 0  # The loader's steps go on from one validation to the next, so it can read ahead.
        self.pictures: list[Tensor] = []

    @torch.no_grad()
    def __call__(self) -> dict[str, float]:
        """The metrics, on every rank. The model is left in eval mode."""
        self.unit.model.eval()
        self.group.share_buffers(self.unit.model)
        evaluator = new_evaluator(self.task)
        start, self.position = self.position, self.position + self.batches
        for index, batch in enumerate(self.loader.batches(start, self.position)):
            reseed(derive(self.seed, Stream.VALIDATION, self.group.rank, index), self.group.device)
            for part, samples in batch.parts:
                with autocast(self.group.device, self.precision):
                    # A filler keeps a sharded model's ranks in step, and its result is thrown away.
                    self.unit(part, evaluator if samples else new_evaluator(self.task), samples)
        self.pictures = getattr(evaluator, "pictures", [])
        return named(evaluator.compute(self.group.gather(evaluator.state())))
