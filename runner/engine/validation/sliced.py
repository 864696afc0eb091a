"""Validation whose batches, random draws and sums are those of the slices, not of the ranks."""

from collections.abc import Callable, Iterator
from typing import Any

from runner.engine.precision import autocast
from runner.engine.validation.validator import Validator
from runner.loader.order import own_slices
from runner.parallel.gathering import slice_pass
from runner.parallel.slices.memory import Memory
from runner.protocols import Batch
from runner.system.seeding import Stream, derive, reseed
from runner.tasks.bound_task import BoundEvaluator


class SlicedValidator(Validator):
    """Each slice has an evaluator, as each rank has otherwise."""

    def __init__(self, slices: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.slices = slices

    def _collect(
        self, batches: Iterator[Batch], after_batch: Callable[[], None]
    ) -> tuple[BoundEvaluator, list[object]]:
        group, own = self.group, own_slices(self.slices, self.group.rank, self.group.size)
        evaluators = [self.task.evaluator() for _ in own]
        for index, batch in enumerate(batches):
            memory = Memory([], self.task.source, group)
            for number, evaluator, (part, samples) in zip(own, evaluators, batch.parts, strict=False):
                memory.rewind()
                reseed(derive(self.seed, Stream.VALIDATION, number, index), group.device)
                with autocast(group.device, self.precision), slice_pass():
                    self._show(self.task_module(part, evaluator, samples), samples)
                if number == 0:
                    memory.keep()
            memory.share()()
            after_batch()
        shares = group.gather([evaluator.state() for evaluator in evaluators])
        reseed(derive(self.seed, Stream.VALIDATION, self.slices), group.device)
        return evaluators[0], [state for share in shares for state in share]
