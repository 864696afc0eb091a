"""Validation in which each sample counts once, however many ranks share it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from runner.distributed import Group
from runner.engine.bound_task import BoundEvaluator, bound
from runner.engine.gathering import filler_pass
from runner.engine.step import autocast
from runner.engine.unit import Unit
from runner.errors import RunError
from runner.protocols import Loader, Task
from runner.seeding import Stream, derive, reseed


def new_evaluator(task: Task) -> BoundEvaluator:
    return bound(task).evaluator()


def named(metrics: Mapping[str, Any], split: str = "val") -> dict[str, float]:
    numbers = {}
    for name, value in sorted(metrics.items()):
        try:
            numbers[f"{split}/{name.removeprefix('val/')}"] = float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise RunError(f'The evaluator\'s "{name}" is not one number. Reduce it, or give it to run.log.') from error
    return numbers


class Validator:
    def __init__(
        self,
        unit: Unit,
        task: Task,
        loader: Loader,
        batches: int,
        group: Group,
        seed: int,
        precision: str,
        split: str = "val",
        samples: int = 0,
    ) -> None:
        self.unit, self.task, self.loader, self.batches = unit, bound(task), loader, batches
        self.group, self.seed, self.precision = group, seed, precision
        self.split, self.samples = split, samples
        self.position = 0  # The loader's steps go on from one validation to the next, so it can read ahead.
        self.pictures: list[Tensor] = []

    @torch.no_grad()
    def __call__(self, after_batch: Callable[[], None] = lambda: None) -> dict[str, float]:
        """The metrics, on every rank. The model is left in eval mode."""
        self.unit.model.eval()
        self.group.share_buffers(self.unit.model)
        evaluator = self.task.evaluator()
        start, self.position = self.position, self.position + self.batches
        for index, batch in enumerate(self.loader.batches(start, self.position)):
            reseed(derive(self.seed, Stream.VALIDATION, self.group.rank, index), self.group.device)
            for part, samples in batch.parts:
                with autocast(self.group.device, self.precision), nullcontext() if samples else filler_pass():
                    # A filler keeps a sharded model's ranks in step, and its result is thrown away.
                    self.unit(part, evaluator if samples else self.task.evaluator(), samples)
            after_batch()
        self.pictures = list(evaluator.members.pictures)
        return named(evaluator.compute(self.group.gather(evaluator.state())), self.split)
