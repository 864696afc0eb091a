"""One rank's work, from an agreed directory to final weights."""

import logging
import math
import signal
import time
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

from runner.assembly.assemble import Assembly, Start, assemble
from runner.assembly.blueprint import read_blueprint
from runner.assembly.data.fingerprints import DataCheck
from runner.assembly.lightning.adopt import for_run
from runner.assembly.preflight import checked
from runner.assembly.trainer import make_tracker
from runner.checkpoint.best_files import file_of, reinstate
from runner.checkpoint.files import newest_checkpoint
from runner.checkpoint.shards.folders import drop_unnamed
from runner.checkpoint.weights import write_weights
from runner.config.amend import changes
from runner.config.batches import BATCH_SIZES
from runner.config.clock import Rung
from runner.config.history import batch_sizes_until
from runner.config.ignored import ignored_settings
from runner.config.names import builtin_value
from runner.config.python_objects import GIVEN
from runner.config.resume import require_stop_ahead
from runner.config.spec import RunSpec
from runner.config.tree import override_key, under
from runner.engine.debug.modes import breakpoints_off
from runner.engine.loop import train
from runner.engine.stopping import Requests, Stop
from runner.engine.trainer import Trainer
from runner.errors import ConfigError, DataChanged, Diverged, own_frames
from runner.launch.announce import announce_cleaned, announce_start, how_to_resume
from runner.launch.ownership import record_start, set_aside
from runner.launch.signals import StopSignals
from runner.optim.frozen_layers import frozen_layers
from runner.optim.schedule import count_elements
from runner.parallel.group import Group
from runner.parallel.hardware import choose_threads, configured_for, device_name
from runner.stats.console import Log, ProgressBar
from runner.stats.notebook import NotebookBar, in_notebook
from runner.stats.reporter import Reporter, RunInfo, Tracker, rewind_logs
from runner.store.losses import LossFile, read_losses
from runner.store.record import RunRecord, Status
from runner.store.run_dir import RunDir
from runner.system.files import write_text
from runner.system.processes import EXIT_OUT_OF_TIME
from runner.tasks.target_scaling import TargetScaling

log = logging.getLogger(__name__)
# What still acts once the last step is done: on the test, and in `at_end`.
_AFTER_THE_STEPS = ("callbacks", "data", "launcher", "loader", "logger")
_STATUS: dict[Stop, Status] = {Stop.FINISHED: "finished", Stop.PAUSED: "paused"}


@dataclass
class Session:
    spec: RunSpec
    run: RunDir
    group: Group
    console: Log
    started: bool = False  # Once true, bad input makes the run fail instead of being refused.
    saved_step: int | None = None  # of the checkpoint that a failure in users' code has left
    elastic: bool = False  # A signal then ends only this round of ranks.

    def train(self, stop: StopSignals) -> int:
        """Run to the end, or until a signal; return the exit code."""
        settings, group = self.spec.settings, self.group
        deadline = time.monotonic() + 60 * (settings.trainer.max_minutes or math.inf)
        self.record: RunRecord = group.gather(self.run.read() if group.leader else RunRecord())[0]
        same_ranks = self.record.get("world_size") == group.size
        fixed = self.record.get("threads") if same_ranks else self.spec.threads
        if settings.trainer.slices:  # A sweep's share of the cores would change the bits.
            fixed = self.record.get("threads")
        self.devices = group.gather(device_name(group.device))
        self.threads = group.gather(choose_threads(settings, group, fixed))[0]
        with configured_for(settings.trainer, self.threads), ExitStack() as cleanup:
            assembly = self._assemble(cleanup)
            trainer = assembly.trainer
            assert trainer
            self.started = True
            return self._run(assembly, trainer, stop, deadline)

    def _run(self, assembly: Assembly, trainer: Trainer, stop: StopSignals, deadline: float) -> int:
        settings, group = self.spec.settings, self.group
        reporter = self._begin(assembly, trainer) if group.leader else Reporter(None, Tracker())
        assembly.preview = None
        status: Status = "failed"
        try:
            if GIVEN in self.spec.config["model"] and "total_steps" not in self.record:
                # Nothing can build this model's first weights again, and training changes them in place.
                trainer.checkpoints.save(0, numbered=True, best=False, before=lambda: None)
            pause, every = self.spec.pause_at, settings.trainer.val_every_steps
            pause = pause.step(assembly.experiment.clock, every) if isinstance(pause, Rung) else pause
            minutes = settings.checkpoint.every_minutes
            every_step, stop_at = trainer.users_watch_steps, settings.trainer.stop_at
            requests = Requests(group, lambda: stop.number, minutes, deadline, pause, every_step, stop_at)
            stopped = train(trainer, reporter, requests)
            if stopped is Stop.FINISHED:
                self._write_weights(trainer, assembly.experiment.folds())
            status = _STATUS.get(stopped, "interrupted")
        except Diverged:
            trainer.checkpoints.record(skipped_steps=trainer.progress()["skipped_steps"])
            raise
        finally:
            self.saved_step = trainer.run.step if trainer.saved_at_failure else None
            trainer.checkpoints.close()  # The last write still uses the reporter.
            reporter.close(status)
        if group.leader:
            self._end(trainer, status, stopped, requests.signal)
        group.gather(None)  # A rank that left now would look like a failure to its agent's peers.
        if stopped in (Stop.OUT_OF_TIME, Stop.AT_STEP):
            return EXIT_OUT_OF_TIME
        return 128 + requests.signal if stopped is Stop.SIGNAL else 0

    @property
    def sharded(self) -> bool:
        return self.spec.settings.trainer.parallel == "fsdp" and self.group.size > 1

    def _assemble(self, cleanup: ExitStack) -> Assembly:
        group = self.group
        with group.together():
            spec, objects = for_run(self.spec, self.record, group)
        self.spec = spec
        for key, reason in ignored_settings(spec, spec.overrides).items():
            log.warning(f"{key} is ignored: {reason}")
        with group.together():
            blueprint = checked(read_blueprint(spec.config, objects))
        checkpoint, self.damaged = newest_checkpoint(self.run, group)
        with group.together():
            announce_cleaned(self.run, self.record, checkpoint["step"] if checkpoint else 0)
            if checkpoint is None and self.run.weights.exists():
                raise ConfigError(
                    f"{self.run.path} has no readable checkpoint, so it would train again from step 0 and overwrite "
                    "its final weights.\n"
                    f"Start a new run from them with init_from={self.run.weights}"
                )
        if checkpoint:
            self._forget_replaced(checkpoint["state"])
        start = Start(self.run.path, self.record.get("facts", {}), checkpoint)
        if checkpoint:
            start.facts = {**start.facts, BATCH_SIZES: batch_sizes_until(self.record, start.step)}
        start.is_shared = isinstance(spec.pause_at, int)
        self.data = start.data = DataCheck(self.record.get("data"), spec.accept_data, start.step)
        if len(set(steps := group.gather(start.step))) > 1:
            raise ConfigError(
                f"The ranks see checkpoints of different steps {steps}. Put {self.run.path} on a shared file system."
            )
        try:
            assembly = assemble(blueprint, group, start, cleanup)
        except DataChanged as error:
            raise ConfigError("\n".join([*self._overridden_data(), str(error)])) from error
        assert assembly.trainer
        self._prepare_to_resume(assembly.trainer)
        return assembly

    def _prepare_to_resume(self, trainer: Trainer) -> None:
        spec, parent = self.spec, self.record.get("parent")
        if spec.settings.trainer.stop_at != builtin_value(self.record["config"], "trainer.stop_at"):
            require_stop_ahead(spec, trainer.run.step)
        if parent and parent["step"] and parent["overrides"] and not self.record["resumes"]:
            self._check_overrides(trainer, parent["overrides"], extends=True)
        elif spec.resume_overrides:
            self._check_overrides(trainer, spec.resume_overrides, self.record["status"] == "finished")
        if trainer.monitor and self.data.bears_on(trainer.monitor.metric):
            trainer.monitor.restart()
        self._find_best(trainer)

    def _overridden_data(self) -> list[str]:
        """A line for each key of the data that this resume or branch has changed."""
        record, parent = self.record, self.record.get("parent")
        if parent and not record["resumes"] and RunDir(parent["directory"]).exists():
            record = RunDir(parent["directory"]).read()  # A new branch's own record has the new values already.
        return [
            f"An override changes {key} from {old!r} to {new!r}. Leave it out to keep the run's data."
            for key, (old, new) in changes(RunSpec.from_record(self.spec.directory, record), self.spec).items()
            if under(key, "data") and key not in self.spec.links and key not in self.spec.secrets
        ]

    def _write_weights(self, trainer: Trainer, folds: list[TargetScaling]) -> None:
        run, watch = trainer.run, trainer.checkpoints.watch
        state, average = run.model.state_dict(), run.ema.average if run.ema else {}
        if watch:
            watch.look()
            state = watch.changed(state)
        if self.group.leader or self.sharded:
            weights = {name: average[name].to(own.dtype) if name in average else own for name, own in state.items()}
            write_weights(self.run.weights, weights, folds, watch.base if watch else None, self.group.leader)

    def _forget_replaced(self, state: dict[str, Any]) -> None:
        """Drops the saved state of each callback whose name now stands for another class."""
        for name, old in self.record["config"]["callbacks"].items():
            new = self.spec.config["callbacks"].get(name)
            if old and new and old.get("_target_") != new.get("_target_"):
                state.pop(f"callbacks.{name}", None)

    def _find_best(self, trainer: Trainer) -> None:
        """best.pt may be of steps that this resume abandons. Find the weights that the checkpoint has for its best."""
        monitor = trainer.monitor
        step = monitor.kept_step if monitor else None
        self.best_file = self.group.gather(file_of(self.run, step) if step and self.group.leader else None)[0]
        if monitor and step and self.best_file is None:
            log.warning(
                f"The best weights, after {step} steps, are no longer kept. best.pt will be the best from here on."
            )
            monitor.kept = None
        trainer.checkpoints.best_step = monitor.kept_step if monitor else None

    def _check_overrides(self, trainer: Trainer, overrides: list[str], extends: bool) -> None:
        run = trainer.run
        if extends:
            run.stop_reason = None  # To extend a run is to overrule whatever stopped it.
        if trainer.checklist.is_open or not trainer.is_finished:
            return
        if extends or not all(under(override_key(o), *_AFTER_THE_STEPS) for o in overrides):
            why = "stopped early" if trainer.stopped_early else f"has done its {run.step} steps"
            key = "early_stop.patience" if trainer.stopped_early else self.spec.settings.trainer.length_key
            raise ConfigError(f"The run {why}, so the overrides would have no effect. Raise {key}.")

    def _begin(self, assembly: Assembly, trainer: Trainer) -> Reporter:
        experiment, run, monitor = assembly.experiment, self.run, trainer.monitor
        clock, step = experiment.clock, trainer.run.step
        set_aside(self.damaged)
        # An unchanged run reaches the same best again, so only a changed one needs to keep the abandoned file.
        reinstate(
            run, self.best_file, keep_abandoned=bool(self.damaged or self.spec.resume_overrides or self.data.changed)
        )
        drop_unnamed(run.checkpoints)
        repeated = read_losses(run.losses, step)
        rewind_logs(run, step, trainer.checklist.lacks("log"), trainer.checklist.lacks("validation"))
        self.console.open(run.log)
        record_start(
            run,
            self.spec,
            self.devices,
            **trainer.progress(),
            total_steps=clock.total_steps,
            steps_per_epoch=clock.steps_per_epoch,
            monitor={"metric": monitor.metric, "mode": monitor.mode} if monitor else None,
            world_size=self.group.size,
            threads=self.threads,
            stages=[(s.step, *count_elements(experiment.model, s)) for s in experiment.stages],
            frozen=frozen_layers(experiment.model, experiment.stages, clock.total_steps),
            facts=experiment.facts.known,
            data=self.data.record(),
            samples={scorer.split: scorer.samples for scorer in (trainer.validator, trainer.tester) if scorer},
        )
        if assembly.preview:
            write_text(run.summary, f"{assembly.preview.summary}\n")
        announce_start(self.spec, self.record, run.read(), experiment, trainer)
        self.data.announce(clock)
        tracker = self._tracker(assembly, step)
        # A bar would draw over a debugger's prompt.
        self.console.has_bar = (self.console.has_bar or in_notebook()) and not self.spec.settings.debug.mode
        bar = (NotebookBar if in_notebook() else ProgressBar)(step, clock.total_steps) if self.console.has_bar else None
        return Reporter(run, tracker, bar, LossFile(run.losses, repeated, self._why_different()))

    def _why_different(self) -> str:
        """The likely reason, if steps that are taken again get other losses."""
        if self.spec.resume_overrides or self.data.changed or self.record.get("world_size") != self.group.size:
            return "The overrides, the changed data or the number of processes may explain that."
        if self.group.device.type != "cpu" and not self.spec.settings.trainer.deterministic:
            return "On this device that needs trainer.deterministic=true."
        return "The code, packages or hardware have changed, or some state is not saved: `runner check` looks for that."

    def _tracker(self, assembly: Assembly, step: int) -> Tracker:
        try:
            tracker = make_tracker(
                assembly.experiment.blueprint.logger, RunInfo(self.run.path, self.spec.shown_config(), step)
            )
        except Exception as error:
            log.warning(f"The logger failed to start, so training continues without it. {error!r}{own_frames(error)}")
            return Tracker()
        if "shared" in self.record and not self.record["resumes"]:
            tracker.replay(self.run.rows())  # The job that trained those steps has its own logger.
        if assembly.preview:
            with breakpoints_off() if self.spec.settings.debug.mode else nullcontext():
                assembly.preview.show(tracker, graph=not self.sharded)
        return tracker

    def _end(self, trainer: Trainer, status: Status, stopped: Stop, number: int) -> None:
        """`number` is that of the signal, if one has stopped the run."""
        step = trainer.run.step
        if findings := trainer.findings():
            self.run.update(**findings)
        if self.elastic and stopped is Stop.SIGNAL:
            self.run.update(**trainer.progress())
            log.info(f"Saved after {step} steps, as a node leaves or joins.")
            return
        progress = trainer.progress()
        if stopped is Stop.AT_STEP:
            progress["stop_reason"] = f"trainer.stop_at={step}"
        self.run.end(status, **progress)
        if stopped is Stop.FINISHED:
            log.info(f"Finished after {step} steps: {self.run.weights}")
        elif stopped is Stop.PAUSED:
            log.info(f"Paused by its sweep after {step} steps.")
        else:
            limits = {Stop.OUT_OF_TIME: "trainer.max_minutes", Stop.AT_STEP: "trainer.stop_at"}
            cause = limits.get(stopped) or signal.Signals(number).name
            log.info(f"Interrupted by {cause} after {step} steps. To continue:")
            log.info(how_to_resume(self.spec, self.run.path))
