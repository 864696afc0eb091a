"""What the ranks do in a replay: they keep the step's weights and batch, and look into them after the last step."""

import copy
import logging
import math
import pdb
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.assembly.assemble import Assembly
from runner.assembly.data.facts import is_stream
from runner.audit.replay.losses import Losses, Singles
from runner.audit.session import Job
from runner.checkpoint.files import read_checkpoint
from runner.data.origins import origin_of
from runner.engine.callbacks import Call
from runner.engine.layers import Layer, LayerWatch
from runner.engine.run import Run
from runner.errors import ConfigError, RunError
from runner.loader.no_data import NoData
from runner.loader.source import Source, StepSamples
from runner.protocols import Batch, Output, Row
from runner.system.devices import to_device
from runner.tensors.sharded import local

log = logging.getLogger(__name__)
OTHER_BATCHES = 3


@dataclass
class Swaps:
    """The losses of this step's batch and of the next few, under this step's weights and under earlier ones."""

    this_now: float
    others_now: float
    this_earlier: float | None = None
    others_earlier: float | None = None
    earlier_step: int | None = None


@dataclass
class Findings:
    samples: list[Row] = field(default_factory=list)  # in the batch's order
    why_no_losses: str = ""
    layers: dict[int, list[Layer]] = field(default_factory=dict)  # by step
    swaps: Swaps | None = None
    rates: dict[int, float] = field(default_factory=dict)  # the learning rate, from the ordinary step on


@dataclass
class _Moment:
    """Just before a step."""

    weights: list[Tensor]
    batch: Batch


class Inspection:
    def __init__(self, step: int, ordinary: int | None, older: tuple[int, Path] | None, is_interactive: bool) -> None:
        """`ordinary` is the step to compare with. `older` is a checkpoint, for where that is not an earlier step."""
        self.step, self.ordinary, self.older, self.is_interactive = step, ordinary, older, is_interactive

    def attach(self, assembly: Assembly, job: Job) -> None:
        assert assembly.trainer
        self.trainer, self.experiment, self.new_callbacks = assembly.trainer, assembly.experiment, job.new_callbacks
        self.moments: dict[int, _Moment] = {}
        self.found, self.indices = Findings(), list[int]()
        self.watch, self.is_compiled = LayerWatch(self.trainer.train_step), self.trainer.settings.trainer.compile
        if self.is_interactive and self.trainer.run.group.size > 1:
            raise ConfigError("--pdb needs one process. Add launcher.nproc=1, which gives the step only to rounding.")
        self.trainer.train_step.watchers.append(self._around)
        for method in ("before_update", "after_step", "after_validation"):
            self.trainer.callbacks.wrap(method, self._not_before_the_step)

    def _not_before_the_step(self, key: str, method: str, call: Call) -> Call:
        def gated(run: Run) -> None:
            if run.values.step >= self.step:
                call(run)

        return gated if key.removeprefix("callbacks.") in self.new_callbacks else call

    @contextmanager
    def _around(self, step: int, batch: Batch) -> Iterator[None]:
        if min(self.step, self.step if self.ordinary is None else self.ordinary) <= step <= self.step:
            self.found.rates[step] = self.trainer.schedule.lr
        if step not in (self.step, self.ordinary):
            yield
            return
        self.moments[step] = _Moment([tensor.to("cpu", copy=True) for tensor in self._tensors()], copy.deepcopy(batch))
        with ExitStack() as stack:
            if step == self.step:
                self.indices = self.trainer.samples_of(step)
                if self.is_interactive:
                    stack.enter_context(self._debugged())
            # Compiled code rounds otherwise than eager code, so its passes are watched afterwards.
            stack.enter_context(self.watch.watching(with_passes=not self.is_compiled))
            yield
        self.found.layers[step] = self.watch.layers

    @contextmanager
    def _debugged(self) -> Iterator[None]:
        train_step = self.trainer.train_step
        task = train_step.objectives[0].task
        call = task.call

        def debugged(model: nn.Module, batch: Any) -> Output:
            task.call = train_step.task_module.run_task = call  # Only the first pass stops.
            debugger = pdb.Pdb(skip=["runner.tasks.bound_task", "runner.audit.*", "torch.nn.modules.module"])
            if (output := debugger.runcall(call, model, batch)) is None:
                raise RunError("The debugger was left before the task had ended.")
            return output

        task.call = debugged
        with train_step.eagerly():
            yield

    def finish(self) -> Findings | None:
        if self.step not in self.moments:
            return None
        trainer, moment = self.trainer, self.moments[self.step]
        trainer.train_step.watchers.clear()
        trainer.run.journal, trainer.run.step = None, self.step
        trainer.schedule.values.step = self.step
        trainer.schedule.train_mode()
        losses = Losses(trainer.train_step)
        self._load(moment)
        if not isinstance(self.experiment.train, NoData):  # The task draws its own samples then.
            singles = losses.of_samples(moment.batch, self._read_alone if trainer.order else None)
            self.found.samples, self.found.why_no_losses = self._rows(moment.batch, singles), singles.why_none
        self.found.swaps = self._swap(losses, moment)
        for step in self.moments if self.is_compiled else ():
            self._watch_passes(step)
        return self.found

    def _tensors(self) -> list[Tensor]:
        model = self.trainer.run.model
        return [local(tensor.detach()) for tensor in (*model.parameters(), *model.buffers())]

    def _load(self, moment: _Moment) -> None:
        for tensor, kept in zip(self._tensors(), moment.weights, strict=False):
            if tensor.shape == kept.shape and 0 not in tensor.stride():
                tensor.copy_(kept)

    def _read_alone(self) -> list[Any]:
        experiment, device = self.experiment, self.trainer.run.group.device
        assert self.trainer.order
        arguments = experiment.train, self.trainer.order, experiment.collate, experiment.augment
        source = Source(*arguments, seeded_as=experiment.seeded_as("train"))
        epoch, samples, passes = source.plan(self.step)
        alone = [(indices[at : at + 1], seeds[at : at + 1], 1) for indices, seeds, size in passes for at in range(size)]
        return [to_device(part, device) for part, _ in source.read(StepSamples(epoch, samples, alone)).parts]

    def _rows(self, batch: Batch, singles: Singles) -> list[Row]:
        nothing = [None] * sum(size for _, size in batch.parts)
        remaining = zip(singles.losses or nothing, singles.largest or nothing, strict=True)
        ranks = self.trainer.run.group.gather([[next(remaining) for _ in range(size)] for _, size in batch.parts])
        # The global batch is dealt to the ranks pass by pass, but a rank's slices follow each other.
        turns = ranks if self.trainer.settings.trainer.slices else zip(*ranks, strict=True)
        ordered = [found for turn in turns for part in turn for found in part]
        dataset = None if is_stream(self.experiment.train) else self.trainer.run.train_set
        indices = self.indices if len(self.indices) == len(ordered) else range(len(ordered))
        return [
            {**origin_of(dataset, index), "index": index, "loss": loss, "max_value": largest}
            for index, (loss, largest) in zip(indices, ordered, strict=True)
        ]

    def _swap(self, losses: Losses, moment: _Moment) -> Swaps:
        numbers = range(self.step + 1, self.step + 1 + OTHER_BATCHES)
        others = list(zip(self.trainer.loader.batches(numbers.start, numbers.stop), numbers, strict=False))

        def both() -> tuple[float, float]:
            found = [losses.of_batch(batch, number) for batch, number in others]
            typical = statistics.median_low(loss if math.isfinite(loss) else math.inf for loss in found)
            return losses.of_batch(moment.batch, self.step), typical

        swaps = Swaps(*both())
        if self.ordinary in self.moments and self.ordinary is not None and self.ordinary < self.step:
            swaps.earlier_step = self.ordinary
            self._load(self.moments[self.ordinary])
        elif self.older and self._load_older(self.older[1]):
            swaps.earlier_step = self.older[0]
        else:
            return swaps
        swaps.this_earlier, swaps.others_earlier = both()
        return swaps

    def _load_older(self, path: Path) -> bool:
        try:
            content: dict[str, Any] | None = read_checkpoint(path)
        except ConfigError:  # It is damaged, or the run has deleted it since.
            content = None
        if not all(self.trainer.run.group.gather(content is not None)) or content is None:
            return False
        self.trainer.checkpoints.restore_weights(content)
        return True

    def _watch_passes(self, step: int) -> None:
        trainer, moment = self.trainer, self.moments[step]
        self._load(moment)
        if trainer.schedule.apply(step):
            trainer.train_step.rewire()
        with self.watch.watching(), torch.enable_grad():
            trainer.train_step(step, moment.batch)
        ratios = {layer.name: layer.update_ratio for layer in self.found.layers[step]}
        self.found.layers[step] = [replace(layer, update_ratio=ratios.get(layer.name)) for layer in self.watch.layers]
