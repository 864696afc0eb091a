"""The training loop. The step number is its only clock."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from runner.checkpoint.files import read_checkpoint
from runner.checkpoint.saving import Checkpoints
from runner.config.settings import Settings
from runner.engine.callbacks import Callbacks
from runner.engine.consensus import Consensus, FailedElsewhere
from runner.engine.control import PAUSED, Control
from runner.engine.debug.profiler import Profiler
from runner.engine.ema import Ema
from runner.engine.follow_up import FollowUp
from runner.engine.journal import Journal
from runner.engine.optimizer_modes import EvalWeights
from runner.engine.run import Run
from runner.engine.step import TrainStep
from runner.engine.validation.monitor import Monitor, metric_value
from runner.engine.validation.named_sets import NamedSets
from runner.engine.validation.validator import Validator
from runner.errors import ConfigError, Diverged, RunError
from runner.optim.schedule import Schedule
from runner.protocols import Loader
from runner.stats.reporter import Reporter
from runner.stats.training import TrainingStats
from runner.store.record import Progress
from runner.system.files import finite

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    settings: Settings
    run: Run
    schedule: Schedule
    loader: Loader
    train_step: TrainStep
    stats: TrainingStats
    validator: Validator | NamedSets | None
    monitor: Monitor | None
    ema: Ema | EvalWeights | None
    checkpoints: Checkpoints
    callbacks: Callbacks
    tester: Validator | NamedSets | None = None
    follow_up: FollowUp = field(default_factory=FollowUp)
    profiler: Profiler | None = None  # No callback, because those make the ranks vote, which it would measure.
    samples_of: Callable[[int], list[int]] = field(default=lambda step: [])  # the indices in a step's global batch
    saved_at_failure: bool = False
    pause_at: int | None = None  # the step after which a sweep wants it saved and ended

    def train(self, reporter: Reporter, control: Control) -> int:
        """Train to the end and return 0, or stop early for a signal and return its number."""
        run, total, follow_up = self.run, self.run.clock.total_steps, self.follow_up
        log_period = self.settings.log.period
        val_period = self.settings.trainer.val_every_steps or run.clock.steps_per_epoch
        save_period = self.settings.checkpoint.every_steps or total
        keep_period = self.settings.checkpoint.keep_every or total
        batches = self.loader.batches(run.step, total)
        signal = PAUSED if self._is_at_pause() and run.step < total and not self.stopped_early else 0

        self._start(reporter)
        first = run.step - follow_up.owed  # A step that failed after its update is taken up where it failed.
        for step in range(first, run.step if self.stopped_early or signal else total):
            self.journal.step = step
            if self.schedule.apply(step):
                self.train_step.rewire()
            if not follow_up.owed:
                passes = self.train_step(step, self.stats.fetch(batches))
                self.stats.add(step, passes, self.train_step.clipped_norm)
                if not passes:
                    self._skipped(step)
                elif self.ema:
                    self.ema.update()
                run.step, follow_up.owed = step + 1, True
                follow_up.done.clear()
            if self._watched:
                self._call("after_step")
            if self.profiler:
                self.profiler.after_step(run)
            reporter.advance(run.step)

            last = run.step == total or run.stop_reason is not None
            if last or step % log_period == 0:
                self._log(step)
            validated = self.validator is not None and (last or run.step % val_period == 0)
            if validated:
                self._validate(step)
            done = last or self.stopped_early
            if done:
                self._log(step)
            follow_up.owed = False

            signal, timed = control.poll()
            signal = PAUSED if self._is_at_pause() else signal
            numbered = done or timed or signal != 0 or run.step % save_period == 0 or run.step % keep_period == 0
            if numbered or validated:
                self._save(numbered)
            if done or signal:
                signal = 0 if done else signal
                break

        control.finish()
        self.checkpoints.wait()
        if not signal:
            self._finish()
        return signal

    @property
    def stop_reason(self) -> str | None:
        monitor = self.monitor
        if self.run.stop_reason is None and monitor is not None and monitor.out_of_patience:
            return f"{monitor.metric} was best after {monitor.best_step} steps"
        return self.run.stop_reason

    @property
    def stopped_early(self) -> bool:
        return self.stop_reason is not None

    def progress(self) -> Progress:
        """The part of run.json that changes as the run goes."""
        kept = self.monitor.kept if self.monitor else None
        return {
            "step": self.run.step,
            "metrics": finite(self.run.metrics),
            "best": {"value": kept[0], "step": kept[1]} if kept else None,
            "skipped_steps": self.train_step.guard.skipped if self.train_step.guard else 0,
            "stop_reason": self.stop_reason,
        }

    def final_weights(self) -> dict[str, Any]:
        return self.run.weights(averaged=True)

    def save_and_restore(self) -> None:
        """Go through a checkpoint, as a resume would."""
        self.consensus.reach()
        self._save_for_all()
        path = self.checkpoints.run.checkpoints / self.settings.checkpoint.file_name(self.run.step)
        self.checkpoints.restore(read_checkpoint(path))

    def close(self) -> None:
        self.checkpoints.close()
        self.loader.close()
        for scorer in (self.validator, self.tester):
            if scorer:
                scorer.loader.close()

    def _is_at_pause(self) -> bool:
        return self.pause_at is not None and self.run.step >= self.pause_at and not self.follow_up.owed

    def _start(self, reporter: Reporter) -> None:
        run = self.run
        self.reporter, self._mode_reported = reporter, False
        self.journal = run.journal = Journal(run.group, reporter.tracker, self.follow_up, self._reports)
        self.journal.step = run.step
        self.consensus = Consensus(run, self.settings.launcher.timeout_minutes)
        self._watched = self.callbacks.has("after_step") or self.train_step.wants_run
        self.callbacks.call("at_start", run)
        self.consensus.reach()
        if self.profiler:
            self.profiler.at_start(run)
        self.stats.timer.start()

    def _reports(self, name: str) -> bool:
        return name in self.stats.series or name in self.run.metrics

    def _call(self, method: str) -> None:
        try:
            self.callbacks.call(method, self.run, self.follow_up.done)
            self.consensus.reach()
        except Exception as error:
            self._save_after(error)
            raise
        if not self.run.model.training:
            self.schedule.train_mode()
            if not self._mode_reported:
                self._mode_reported = True
                log.info(f"A callback's {method} left the model in eval mode. It is put back in train mode each time.")

    def _skipped(self, step: int) -> None:
        guard = self.train_step.guard
        assert guard
        self.stats.note_peak(guard.loss)
        self.consensus.reach()
        self.journal.flush(self.reporter)
        self.reporter.skipped(step, guard.reason, self.samples_of(step))
        if guard.exhausted:
            raise Diverged(
                f"The last {guard.in_a_row} steps, up to step {step}, were all left out: {guard.reason}. "
                "Lower optimizer.lr, check the data, or raise guard.max_in_a_row."
            )

    def _log(self, step: int) -> None:
        if not self.follow_up.lacks("log"):
            return
        row = self.stats.row(step, self.schedule.lr, self.loader.ready()) | self.schedule.scheduled(step)
        extras = {f"lr/{name}": rate for name, rate in self.schedule.rates().items()}
        if self.stats.timer.first is not None:  # Or the update was an earlier process's, and its gradient is gone.
            extras["grad_norm"] = self.train_step.grad_norm()
        if (largest := self.stats.take_largest_norm()) is not None:
            extras["grad_norm_max"] = largest
        if self.train_step.guard:
            row.setdefault("skipped_steps", self.train_step.guard.skipped)
        self.journal.flush(self.reporter)
        self.reporter.training(row, extras)
        self.follow_up.done.add("log")
        self.checkpoints.check()

    def _validate(self, step: int) -> None:
        assert self.validator and self.monitor
        self.stats.flush()
        if self.follow_up.lacks("validation"):
            try:
                with self._scoring("val/"):
                    metrics = self.validator(self.consensus.reach)
                metric_value(metrics, self.monitor.metric)
                for observe, metric in self.schedule.observers:
                    observe(metric_value(metrics, metric or self.monitor.metric))
                self.consensus.reach()
            except Exception as error:
                self._save_after(error)
                raise
            self.run.metrics = metrics
            self.monitor.observe(self.run.step, metrics)
            self.journal.flush(self.reporter)
            self.reporter.validation(step, metrics)
            if self.validator.pictures:
                self.reporter.tracker.show_samples(step, "val", self.validator.pictures)
            self.follow_up.done.add("validation")
        self._call("after_validation")
        self.stats.timer.start()

    def _finish(self) -> None:
        run = self.run
        if (guard := self.train_step.guard) and guard.skipped:
            log.warning(f"guard: {guard.skipped} of {run.step} steps were left out. metrics.jsonl names their samples.")
        if self.stopped_early:
            log.info(f"Stopping early: {self.stop_reason}.")
        self.journal.step = run.values.step = last = max(run.step - 1, 0)
        if self.profiler:
            self.profiler.at_end(run)
        self.saved_at_failure = run.step > 0  # The last step's checkpoint is whole.
        self.callbacks.call("at_end", run)
        if self.tester:
            with self._scoring("test/"):
                metrics = self.tester()
            run.metrics = run.metrics | metrics
        self.consensus.reach()
        self.journal.flush(self.reporter)
        if self.tester:
            self.reporter.validation(last, metrics, "test")

    @contextmanager
    def _scoring(self, prefix: str) -> Iterator[None]:
        try:
            with self.ema.applied() if self.ema else nullcontext(), self.journal.under(prefix):
                yield
        finally:
            self.schedule.train_mode()

    def _save(self, numbered: bool) -> None:
        self.stats.flush()
        self.journal.flush(self.reporter)
        best = self.monitor is not None and self.monitor.kept_step == self.run.step
        if numbered or best:
            self.reporter.tracker.call("flush")
            self.checkpoints.save(self.run.step, numbered, best, before=self.reporter.sync)
        self.checkpoints.record(**self.progress())
        self.stats.timer.start()

    def _save_for_all(self) -> None:
        """Save, and go on only once the file is whole."""
        self._save(numbered=True)
        self.checkpoints.wait()
        self.run.group.gather(None)

    def _save_after(self, error: Exception) -> None:
        """Users' code has failed, with the update done. Keep the run, so that it can be fixed and resumed."""
        if isinstance(error, FailedElsewhere) or self.consensus.announce_failure():
            try:
                self.journal.drop_unfinished()
                self._save_for_all()
                self.saved_at_failure = True
            except (RunError, ConfigError) as second:
                log.warning(f"The run could not be saved before it failed. {second}")
