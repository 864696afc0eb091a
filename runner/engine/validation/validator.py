"""Validation in which each sample counts once, however many ranks share it."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from runner.engine.precision import autocast
from runner.errors import RunError
from runner.parallel.gathering import filler_pass, unsplit_pass
from runner.parallel.group import Group
from runner.protocols import Batch, Loader, Task
from runner.stats.named_arrays import Axes, NamedRows
from runner.system.files import write_text
from runner.system.seeding import Stream, derive, reseed
from runner.tasks.bound_task import BoundEvaluator, bound
from runner.tasks.task_module import TaskModule

if TYPE_CHECKING:
    from runner.engine.fitting import Fitting

ARRAYS = "arrays"  # the folder of a run with the metrics that are vectors or matrices


def named(metrics: Mapping[str, Any], split: str = "val") -> dict[str, float]:
    numbers = {}
    for name, value in sorted(metrics.items()):
        try:
            numbers[f"{split}/{name.removeprefix('val/')}"] = float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise RunError(f'The evaluator\'s "{name}" is not one number. Reduce it, or give it to run.log.') from error
    return numbers


def as_lists(arrays: Mapping[str, Tensor]) -> dict[str, Any]:
    """With null for each number that JSON cannot hold."""
    return json.loads(json.dumps({k: array.tolist() for k, array in arrays.items()}), parse_constant=lambda _: None)


class OutputWatcher(Protocol):
    """Sees what the evaluator makes of each pass, in the order of the samples."""

    def begin(self) -> None: ...

    def note(self, output: object, samples: int) -> None: ...


class Validator:
    watcher: OutputWatcher | None = None

    def __init__(
        self,
        task_module: TaskModule,
        task: Task,
        loader: Loader,
        batches: int,
        group: Group,
        seed: int,
        precision: str,
        split: str = "val",
        samples: int = 0,
        fitting: "Fitting | None" = None,
        is_split: bool = True,
    ) -> None:
        """Unless `is_split`, every rank scores the whole set, and the leader's result counts."""
        self.fitting, self.is_split = fitting, is_split
        self.task_module, self.task, self.loader, self.batches = task_module, bound(task), loader, batches
        self.group, self.seed, self.precision = group, seed, precision
        self.split, self.samples = split, samples
        self.position = 0  # The loader's steps go on from one validation to the next, so it can read ahead.
        self.pictures: list[Tensor] = []
        self.arrays: dict[str, Tensor] = {}  # the latest metrics that are more than one number
        self.array_classes: dict[str, Axes] = {}  # for those of them that are by class

    @torch.no_grad()
    def __call__(self, after_batch: Callable[[], None] = lambda: None) -> dict[str, float]:
        """The metrics, on every rank. The model is left in eval mode."""
        if (run := self.task.run) is None:
            return self._score(after_batch)
        run.split = self.split
        try:
            return self._score(after_batch)
        finally:
            run.split = None

    def _score(self, after_batch: Callable[[], None]) -> dict[str, float]:
        self.task_module.model.eval()
        self.group.share_buffers(self.task_module.model)
        start, self.position = self.position, self.position + self.batches

        def collect() -> tuple[BoundEvaluator, list[object]]:
            if self.watcher:
                self.watcher.begin()
            return self._collect(self.loader.batches(start, self.position), after_batch)

        if self.fitting:
            self.fitting.begin(self.task.run.step if self.task.run else 0)
        with nullcontext() if self.is_split else unsplit_pass():
            evaluator, states = self.fitting.repeat(self.task, collect) if self.fitting else collect()
            metrics = named(evaluator.compute(states if self.is_split else states[:1]), self.split)
        self.pictures = list(evaluator.members.pictures)
        if self.task.metrics:
            metrics = self.group.gather(metrics)[0]  # A metric may draw at random, and the ranks must decide alike.
            self.arrays = {f"{self.split}/{name}": array for name, array in evaluator.arrays.items()}
            axes = {name: self.task.metrics.axes(name, array) for name, array in evaluator.arrays.items()}
            self.array_classes = {f"{self.split}/{name}": found for name, found in axes.items() if found}
            self._keep_arrays()
        return metrics

    def _collect(
        self, batches: Iterator[Batch], after_batch: Callable[[], None]
    ) -> tuple[BoundEvaluator, list[object]]:
        """This rank's evaluator, and the states of all."""
        evaluator, rank = self.task.evaluator(), self.group.rank if self.is_split else 0
        for index, batch in enumerate(batches):
            reseed(derive(self.seed, Stream.VALIDATION, rank, index), self.group.device)
            with self.fitting.watching() if self.fitting else nullcontext():
                for part, samples in batch.parts:
                    with autocast(self.group.device, self.precision), nullcontext() if samples else filler_pass():
                        # A filler keeps a sharded model's ranks in step, and its result is thrown away.
                        own = evaluator if samples else self.task.evaluator()
                        self._show(self.task_module(part, own, samples), samples)
            after_batch()
            if self.fitting:
                self.fitting.require_fit()
        return evaluator, self.group.gather(evaluator.state())

    def _show(self, output: object, samples: int) -> None:
        if self.watcher and samples:
            with torch.autocast(self.group.device.type, enabled=False):
                self.watcher.note(output, samples)

    def _keep_arrays(self) -> None:
        run = self.task.run
        if run is None or run.journal is None:  # `eval` has its own file, and no logger.
            return
        names = self.group.gather(list(self.arrays) if run.journal.media.has("matrix") else [])[0]
        for name in names:  # Every rank logs, so that all take part when the journal is written.
            array = self.arrays[name] if self.group.leader else torch.zeros(2)
            array, axes = array.flatten(1) if array.ndim > 2 else array, self.array_classes.get(name)
            run.log(name, NamedRows(torch.atleast_2d(array).double().tolist(), axes) if axes else array)
        if self.arrays and self.group.leader:
            path = run.directory / ARRAYS / self.split / f"{run.step}.json"
            write_text(path, json.dumps(as_lists(self.arrays)) + "\n")
            if self.array_classes:  # Beside the steps' files, whose readers expect nothing but arrays in them.
                write_text(path.parent.with_name(f"{path.parent.name}.classes.json"), json.dumps(self.array_classes))
