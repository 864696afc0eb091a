"""The training loop. The step number is its only clock."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from runner.config.settings import Settings
from runner.engine.callbacks import Callbacks, Run
from runner.engine.checkpoint_files import snapshot
from runner.engine.checkpoints import Checkpoints
from runner.engine.control import Control
from runner.engine.ema import Ema
from runner.engine.evaluation import Validator
from runner.engine.monitor import Monitor, metric_value
from runner.engine.step import TrainStep
from runner.files import finite
from runner.loader.source import Loader
from runner.optim.schedule import Schedule
from runner.stats.reporter import Reporter
from runner.stats.training import TrainingStats

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    settings: Settings
    run: Run
    schedule: Schedule
    loader: Loader
    train_step: TrainStep
    stats: TrainingStats
    validator: Validator | None
    monitor: Monitor | None
    ema: Ema | None
    checkpoints: Checkpoints
    callbacks: Callbacks

    def train(self, reporter: Reporter, control: Control) -> int:
        """Train to the end and return 0, or stop early for a signal and return its number."""
        run, total = self.run, self.run.clock.total_steps
        log_period = self.settings.log.period
        val_period = self.settings.trainer.val_every_steps or run.clock.steps_per_epoch
        save_period = self.settings.checkpoint.every_steps or total
        batches = self.loader.batches(run.step, total)
        signal = 0

        self.callbacks.call("at_start", run)
        self.stats.timer.start()
        for step in range(run.step, run.step if self.stopped_early else total):
            if self.schedule.apply(step):
                self.train_step.rewire()
            self.stats.add(step, self.train_step(step, self.stats.fetch(batches)))
            if self.ema:
                self.ema.update()
            run.step = step + 1
            self.callbacks.call("after_step", run)
            reporter.advance(run.step)

            logged = step % log_period == 0 or run.step == total
            if logged:
                self._log(step, reporter)
            validated = self.validator is not None and (run.step % val_period == 0 or run.step == total)
            best = validated and self._validate(step, reporter)
            done = run.step == total or self.stopped_early
            if done and not logged:
                self._log(step, reporter)

            signal, timed = control.poll()
            numbered = done or timed or signal != 0 or run.step % save_period == 0
            if numbered or validated:
                self._save(numbered, best, reporter)
            if done or signal:
                signal = 0 if done else signal
                break

        control.finish()
        self.checkpoints.wait()
        if not signal:
            self.callbacks.call("at_end", run)
        return signal

    @property
    def stopped_early(self) -> bool:
        return self.monitor is not None and self.monitor.out_of_patience

    def progress(self) -> dict[str, Any]:
        """The part of run.json that changes as the run goes."""
        monitor = self.monitor
        best = {"value": monitor.best, "step": monitor.best_step} if monitor and monitor.best_step else None
        return {"step": self.run.step, "metrics": finite(self.run.metrics), "best": best}

    def final_weights(self) -> dict[str, Any]:
        return snapshot({**self.run.model.state_dict(), **(self.ema.average if self.ema else {})}, "model")

    def close(self) -> None:
        self.checkpoints.close()
        self.loader.close()
        if self.validator:
            self.validator.loader.close()

    def _log(self, step: int, reporter: Reporter) -> None:
        row = self.stats.row(step, self.schedule.lr, self.loader.ready())
        rates = {f"lr/{name}": rate for name, rate in self.schedule.rates().items()}
        reporter.training(row, rates | {"grad_norm": self.train_step.grad_norm()})
        self.checkpoints.check()

    def _validate(self, step: int, reporter: Reporter) -> bool:
        """Validate, and tell whether this is the best result so far."""
        assert self.validator and self.monitor
        self.stats.flush()
        with self.ema.applied() if self.ema else nullcontext():
            self.run.metrics = metrics = self.validator()
        self.schedule.train_mode()
        reporter.validation(step, metrics)
        if self.validator.pictures:
            reporter.tracker.call("images", step, "val", self.validator.pictures)
        policy: Any = self.schedule.policy
        if hasattr(policy, "observe"):
            policy.observe(metric_value(metrics, getattr(policy, "metric", self.monitor.metric)))
        best = self.monitor.observe(self.run.step, metrics)
        self.callbacks.call("after_validation", self.run)
        if self.stopped_early:
            log.info(f"Stopping early: {self.monitor.metric} was best after {self.monitor.best_step} steps.")
        self.stats.timer.start()
        return best

    def _save(self, numbered: bool, best: bool, reporter: Reporter) -> None:
        self.stats.flush()
        if numbered or best:
            reporter.tracker.call("flush")
            self.checkpoints.save(self.run.step, numbered, best, before=reporter.sync)
        self.checkpoints.record(**self.progress())
        self.stats.timer.start()
