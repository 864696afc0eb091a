"""All that the loop does beside the update: callbacks, log lines, validation and checkpoints."""

import logging
from contextlib import nullcontext
from datetime import timedelta

from runner.checkpoint.changes import fingerprints
from runner.engine.journal import Journal
from runner.engine.stopping import Requests, Stop
from runner.engine.trainer import Trainer
from runner.engine.validation.monitor import metric_value
from runner.engine.validation.named_sets import NamedSets
from runner.engine.validation.validator import Validator
from runner.errors import ConfigError, Diverged, RunError
from runner.parallel.agreement import FailedElsewhere, Vote
from runner.stats.reporter import Reporter
from runner.system.seeding import Stream, derive, reseed
from runner.tensors.sharded import is_sharded

log = logging.getLogger(__name__)
_PATIENCE = timedelta(seconds=10)  # of a rank that has failed, for the others to come and help with the save


class AfterUpdate:
    """Every rank makes the same calls."""

    def __init__(self, trainer: Trainer, reporter: Reporter, requests: Requests) -> None:
        self.trainer, self.reporter, self.requests = trainer, reporter, requests
        self.run, self.stats, self.checklist = run, stats, _ = trainer.run, trainer.stats, trainer.checklist
        settings, total = trainer.settings, run.engine_clock.total_steps
        self.log_period = settings.log.period
        self.val_period = settings.trainer.val_every_steps or run.engine_clock.steps_per_epoch
        self.save_period = settings.checkpoint.every_steps or total
        self.keep_period = settings.checkpoint.keep_every or total
        self.journal = run.journal = Journal(
            run.group,
            reporter,
            self.checklist,
            trainer.schedule.values,
            is_taken=lambda name: name in stats.series or name in run.metrics,
            names=stats.users_names,
        )
        stats.on_losses = reporter.step_losses
        trainer.train_step.is_logged = self._may_log
        self.spread_steps = trainer.checkpoints.spread.steps if trainer.checkpoints.spread else ()
        self._users_watch_steps = trainer.users_watch_steps
        self._flush_with_lines = trainer.users_watch_steps or run.group.size == 1  # On ranks it costs a collective.
        self._validated_weights: dict[str, str] | None = None
        self._mode_reported = False

    def start(self) -> Stop | None:
        """Call `at_start`, and finish the step that an earlier process failed in. The run may have nothing left."""
        trainer, run = self.trainer, self.run
        with trainer.attributes.around_at_start() if trainer.attributes else nullcontext():
            trainer.callbacks.call("at_start", run)
        if trainer.schedule.edits:
            trainer.schedule.edits.after_at_start()
        self._agree()
        if not self._flush_with_lines:
            self.journal.flush()
        trainer.own_callbacks.call("at_start", run)
        self.stats.timer.start_run()
        if self.checklist.is_open:
            if trainer.schedule.apply(run.step - 1):
                trainer.train_step.rewire()
            self.checklist.restore_random_state()
            return self(run.step - 1)
        return Stop.FINISHED if trainer.is_finished else Stop.PAUSED if run.step >= self.requests.pause_at else None

    def __call__(self, step: int) -> Stop | None:
        """Do what is due after the update of `step`. Returns why to stop, or None to go on."""
        trainer, run = self.trainer, self.run
        if not self.checklist.is_open:
            self.checklist.open()
        if self._users_watch_steps:
            self._call_users("after_step")
        trainer.own_callbacks.call("after_step", run)
        self.reporter.advance(run.step)

        finished = run.step == run.engine_clock.total_steps or run.stop_reason is not None
        if finished or step % self.log_period == 0:
            self._log(step)
        if validated := trainer.validator is not None and (finished or run.step % self.val_period == 0):
            self._validate(step)
            if finished := trainer.is_finished:
                self._log(step)
        self.checklist.is_open = False

        stop, timed = self.requests.check(run.step)
        stop = Stop.FINISHED if finished else stop
        numbered = stop is not None or timed or run.step % self.save_period == 0 or run.step % self.keep_period == 0
        numbered = numbered or run.step in self.spread_steps
        if numbered or validated:
            self._save(numbered)
        return stop

    def report_skipped(self, step: int) -> None:
        """The guard has left out the update of `step`."""
        guard = self.trainer.train_step.guard
        assert guard
        self.stats.flush()
        self.stats.note_peak(guard.loss)
        self.reporter.step_losses({step: guard.loss})
        self.journal.flush()
        self.reporter.skipped(step, guard.reason, self.trainer.samples_of(step))
        if guard.in_a_row > guard.settings.max_in_a_row:
            raise Diverged(
                f"The last {guard.in_a_row} updates, up to step {step}, were all skipped: {guard.reason}. Lower "
                "optimizer.lr, check the data, or raise guard.max_in_a_row."
            )

    def end(self, stop: Stop) -> None:
        """Wait for the last checkpoint. For a finished run, call `at_end` and score the final weights."""
        trainer, run = self.trainer, self.run
        self.requests.finish()
        trainer.checkpoints.wait()
        if stop is not Stop.FINISHED:
            return
        if (guard := trainer.train_step.guard) and guard.skipped:
            log.warning(f"guard: {guard.skipped} of {run.step} steps were skipped. metrics.jsonl names their samples.")
        if trainer.stopped_early:
            log.info(f"Stopping early: {trainer.stop_reason}.")
        trainer.schedule.values.step = last = max(run.step - 1, 0)
        trainer.own_callbacks.call("at_end", run)
        trainer.saved_at_failure = run.step > 0  # The last step's checkpoint is whole.
        scores = {"val": self._score(trainer.validator, "val")} if self._call_at_end() else {}
        if trainer.tester:
            scores["test"] = self._score(trainer.tester, "test")
        self._agree()
        self.journal.flush()
        for split, metrics in scores.items():
            run.metrics = run.metrics | metrics
            self.reporter.validation(last, metrics, split)

    def _call_at_end(self) -> bool:
        """Returns whether callbacks have changed the weights since they were validated."""
        trainer, run = self.trainer, self.run
        before = self._validated_weights or (self._weights() if trainer.callbacks.has("at_end") else None)
        reseed(derive(trainer.settings.seed, Stream.END, run.group.rank), run.group.device)
        trainer.callbacks.call("at_end", run)
        self._agree()
        if not (before and any(run.group.gather(self._weights() != before))):
            return False
        log.info("A callback has changed the weights since their last validation, so they are validated again.")
        run.group.broadcast(p for p in run.model.parameters() if not is_sharded(p))  # The leader's are saved.
        return True

    def _weights(self) -> dict[str, str] | None:
        return fingerprints(self.run.model, self.run.model.state_dict()) if self.trainer.validator else None

    def _call_users(self, method: str) -> None:
        try:
            for name, call in self.trainer.callbacks.calls[method].items():
                if name not in self.checklist.done:
                    self.checklist.before_callback()
                    call(self.run)
                    self.checklist.done.add(name)
            self._agree()
        except Exception as error:
            self._save_after(error)
            raise
        if not self.run.model.training:
            self.trainer.schedule.train_mode()
            if not self._mode_reported:
                self._mode_reported = True
                log.info(f"A callback's {method} left the model in eval mode. It is put back in train mode each time.")

    def _agree(self) -> None:
        """After users' code has run: if it has failed or stopped the run on one rank, that holds for all."""
        run = self.run
        if run.group.size > 1:
            agreed = run.group.vote(Vote(stop_called=run.stop_reason is not None))()
            if agreed.failed:
                raise FailedElsewhere("Another rank has failed.")
            if agreed.stop_called:
                run.stop_reason = next(reason for reason in run.group.gather(run.stop_reason) if reason is not None)

    def _may_log(self, step: int) -> bool:
        """Whether `step` has a log line, or is validated and so may be the last."""
        is_validated = self.trainer.validator is not None and (step + 1) % self.val_period == 0
        return step % self.log_period == 0 or step + 1 == self.run.engine_clock.total_steps or is_validated

    def _grad_norm(self) -> float | None:
        is_from_earlier_process = self.stats.timer.first is None
        return self.checklist.grad_norm if is_from_earlier_process else self.trainer.train_step.logged_norm()

    def _log(self, step: int) -> None:
        if not self.checklist.lacks("log"):
            return
        schedule, train_step = self.trainer.schedule, self.trainer.train_step
        row = self.stats.row(step, schedule.lr, self.trainer.loader.ready()) | schedule.scheduled(step)
        extras = {f"lr/{name}": rate for name, rate in schedule.rates().items()}
        if self.trainer.layers:
            extras |= self.trainer.layers.scalars()
        if train_step.guard:
            row.setdefault("skipped_steps", train_step.guard.skipped)
        if self._flush_with_lines:
            self.journal.flush()
        self.reporter.training(row | self.stats.norms(self._grad_norm()), extras)
        self.checklist.done.add("log")
        self.trainer.checkpoints.check()

    def _validate(self, step: int) -> None:
        validator, monitor = self.trainer.validator, self.trainer.monitor
        assert validator and monitor
        self.stats.flush()
        if self.checklist.lacks("validation"):
            try:
                metrics = self._score(validator, "val")
                metric_value(metrics, monitor.metric)
                for observe, metric in self.trainer.schedule.observers:
                    observe(metric_value(metrics, metric or monitor.metric))
                self._agree()
            except Exception as error:
                self._save_after(error)
                raise
            self.run.metrics = metrics
            monitor.observe(self.run.step, metrics)
            self.journal.flush()
            self.reporter.validation(step, metrics)
            if validator.pictures:
                self.reporter.tracker.show_samples(step, "val", validator.pictures)
            self.checklist.done.add("validation")
        if self.trainer.callbacks.has("after_validation"):
            self._validated_weights = self._weights()
            self._call_users("after_validation")
        self.stats.timer.start()

    def _score(self, scorer: Validator | NamedSets | None, split: str) -> dict[str, float]:
        assert scorer
        try:
            with self.trainer.ema.applied() if self.trainer.ema else nullcontext(), self.journal.under(f"{split}/"):
                return scorer(self._agree)
        finally:
            self.trainer.schedule.train_mode()

    def _save(self, numbered: bool) -> None:
        """Save a checkpoint named by its step if `numbered`, and best.pt if this step is the best."""
        trainer, step = self.trainer, self.run.step
        self.stats.flush()
        self.journal.flush()
        best = trainer.monitor is not None and trainer.monitor.kept_step == step
        trainer.check_data()
        if findings := trainer.findings():
            trainer.checkpoints.record(**findings)
        if numbered or best:
            self.reporter.tracker.call("flush")
            trainer.checkpoints.save(step, numbered, best, before=self.reporter.sync)
        trainer.checkpoints.record(**trainer.progress())
        self.stats.timer.start()

    def _save_after(self, error: Exception) -> None:
        """Users' code has failed with the update done. Save the run, so that it can be fixed and resumed."""
        group = self.run.group
        try:
            if not isinstance(error, FailedElsewhere):
                group.vote(Vote(failed=True), _PATIENCE)()
        except RuntimeError:  # The others wait in some other collective, and so cannot help to save.
            return
        try:
            self.journal.drop_from(self.checklist.after_failure())
            self.checklist.grad_norm = self._grad_norm()
            self._save(numbered=True)
            self.trainer.checkpoints.wait()
            group.gather(None)  # A rank that ended now would take the leader with it in mid-write.
            self.trainer.saved_at_failure = True
        except (RunError, ConfigError) as second:
            log.warning(f"The run could not be saved before it failed. {second}")
