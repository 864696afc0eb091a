"""The parts that the loop works with."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from runner.checkpoint.saving import Checkpoints
from runner.config.settings import Settings
from runner.engine.callbacks import Callbacks
from runner.engine.checklist import Checklist
from runner.engine.ema import Ema
from runner.engine.optimizer_modes import EvalWeights
from runner.engine.run import Run
from runner.engine.step import Step
from runner.engine.validation.monitor import Monitor
from runner.engine.validation.named_sets import NamedSets
from runner.engine.validation.validator import Validator
from runner.loader.order import Order
from runner.optim.schedule import Schedule
from runner.protocols import Loader
from runner.stats.training import TrainingStats
from runner.store.record import Findings, Progress
from runner.system.files import finite

if TYPE_CHECKING:
    from runner.checkpoint.attributes.changes import Attributes
    from runner.engine.layers import LayerLog


@dataclass
class Trainer:
    settings: Settings
    run: Run
    schedule: Schedule
    loader: Loader
    train_step: Step
    stats: TrainingStats
    validator: Validator | NamedSets | None
    monitor: Monitor | None
    ema: Ema | EvalWeights | None
    checkpoints: Checkpoints
    callbacks: Callbacks
    checklist: Checklist
    tester: Validator | NamedSets | None = None
    own_callbacks: Callbacks = field(default_factory=lambda: Callbacks({}))  # for `trainer.profile` and `debug`
    samples_of: Callable[[int], list[int]] = field(default=lambda step: [])  # the indices in a step's global batch
    findings: Callable[[], Findings] = Findings  # what run.json must hold before a checkpoint can be resumed
    order: Order | None = None  # of the training samples, unless they come from a stream or a live set
    layers: "LayerLog | None" = None
    attributes: "Attributes | None" = None
    check_data: Callable[[], None] = lambda: None  # warns if the training set has changed behind the loader's copy
    why_inexact: str | None = None  # why steps taken again from a checkpoint may get other samples, if they may
    saved_at_failure: bool = False  # Users' code has failed, and a checkpoint holds all that was done.

    @property
    def stop_reason(self) -> str | None:
        monitor = self.monitor
        if self.run.stop_reason is None and monitor is not None and monitor.out_of_patience:
            return f"{monitor.metric} was best after {monitor.best_step} steps"
        return self.run.stop_reason

    @property
    def stopped_early(self) -> bool:
        return self.stop_reason is not None

    @property
    def is_finished(self) -> bool:
        return self.run.step == self.run.engine_clock.total_steps or self.stopped_early

    @property
    def users_watch_steps(self) -> bool:
        """Whether users' code may fail or stop the run at any step, so that the ranks must agree after each."""
        return self.callbacks.has("after_step") or self.callbacks.has("before_update") or self.train_step.wants_run

    def progress(self) -> Progress:
        """The part of run.json that changes as the run goes."""
        kept = self.monitor.kept if self.monitor else None
        progress: Progress = {
            "step": self.run.step,
            "metrics": finite(self.run.metrics),
            "best": {"value": kept[0], "step": kept[1]} if kept else None,
            "skipped_steps": self.train_step.guard.skipped if self.train_step.guard else 0,
            "stop_reason": self.stop_reason,
        }
        if (seconds := self.stats.timer.total) is not None:
            progress["timed"] = (self.run.step, seconds)
        if self.attributes and any(self.attributes.found.values()):
            progress["attributes"] = copy.deepcopy(self.attributes.found)
        return progress

    def close(self) -> None:
        self.checkpoints.close()
        self.loader.close()
        for scorer in (self.validator, self.tester):
            if scorer:
                scorer.loader.close()
