"""One rank's work, from an agreed directory to final weights."""

import logging
import signal
from contextlib import ExitStack
from dataclasses import dataclass

from runner.build.experiment import Experiment, build_experiment
from runner.build.preflight import check_components
from runner.build.preview import Preview
from runner.build.probe import make_monitor
from runner.build.trainer import build_parallel, build_tracker, build_trainer, place
from runner.config.ignored import ignored_settings
from runner.config.spec import RunSpec
from runner.distributed import Group
from runner.engine.checkpoint_files import newest_checkpoint
from runner.engine.control import Control
from runner.engine.loop import Trainer
from runner.engine.weights import initialise, write_weights
from runner.errors import ConfigError
from runner.files import write_text
from runner.launch.hardware import choose_threads, configured, device_name
from runner.launch.ownership import record_start, set_aside, versions
from runner.launch.signals import StopSignals
from runner.optim.schedule import count_elements, freeze, stage_at
from runner.run_dir import RunDir, resume_command, timestamp
from runner.stats.console import Log, ProgressBar
from runner.stats.reporter import Reporter, Tracker, rewind_logs

log = logging.getLogger(__name__)


@dataclass
class Session:
    spec: RunSpec
    run: RunDir
    group: Group
    console: Log
    started: bool = False  # From then on, bad input fails the run rather than refusing it.

    def train(self, stop: StopSignals) -> int:
        """Run to the end, or until a signal; return the exit code."""
        settings, group = self.spec.settings, self.group
        self.record = group.gather(self.run.read() if group.leader else {})[0]
        same_ranks = self.record.get("world_size") == group.size
        fixed = self.record.get("threads") if same_ranks else self.spec.threads
        self.devices = group.gather(device_name(group.device))
        self.threads = group.gather(choose_threads(settings, group, fixed))[0]
        with configured(self.threads, settings.trainer.deterministic), ExitStack() as cleanup:
            experiment = self._experiment()
            trainer = self._trainer(experiment, cleanup)
            self.started = True
            reporter = self._begin(experiment, trainer) if group.leader else Reporter(None, Tracker())
            status = "failed"
            try:
                stopped = trainer.train(
                    reporter, Control(group, lambda: stop.number, settings.checkpoint.every_minutes)
                )
                status = "interrupted" if stopped else "finished"
                weights = None if stopped else trainer.final_weights()
                if group.leader and weights is not None:
                    write_weights(self.run.weights, weights, experiment.folds())
            finally:
                trainer.checkpoints.close()  # The last write still uses the reporter.
                reporter.close(status)
            if group.leader:
                self._end(trainer, status, stopped)
            group.gather(None)  # A rank that left now would look like a failure to its agent's peers.
            return 128 + stopped if stopped else 0

    @property
    def sharded(self) -> bool:
        return self.spec.settings.trainer.parallel == "fsdp" and self.group.size > 1

    def _experiment(self) -> Experiment:
        for key, reason in ignored_settings(self.spec, self.spec.overrides).items():
            log.warning(f"{key} is ignored: {reason}")
        # One rank of each host goes first, so that it alone downloads or prepares data.
        for first in (True, False):
            with self.group.together():
                if first == self.group.first_on_host:
                    check_components(self.spec.config)
                    experiment = build_experiment(self.spec.config, self.record.get("facts"))
        return experiment

    def _trainer(self, experiment: Experiment, cleanup: ExitStack) -> Trainer:
        settings, group = experiment.settings, self.group
        with group.together():
            checkpoint, self.damaged = newest_checkpoint(self.run)
            step = checkpoint["step"] if checkpoint else 0
            if step > experiment.clock.total_steps:
                raise ConfigError(
                    f"The run has done {step} steps, more than the {experiment.clock.total_steps} now asked for. "
                    "Give a greater trainer.epochs or trainer.max_steps."
                )
            if settings.init_from and checkpoint is None:
                initialise(experiment.model, settings.init_from)
            freeze(experiment.model, stage_at(experiment.stages, step))
            probe = place(experiment, group, self.sharded)
            monitor = make_monitor(experiment, experiment.policy, probe)
            # Taken before the model is sharded, and written once nothing can refuse the run.
            self.preview = Preview(probe) if group.leader and step == 0 else None
        if len(set(steps := group.gather(step))) > 1:
            raise ConfigError(
                f"The ranks see checkpoints of different steps {steps}. Put {self.run.path} on a shared file system."
            )
        parallel = build_parallel(experiment, group)
        with group.together():
            trainer = build_trainer(experiment, parallel, monitor, group, self.run)
            cleanup.callback(trainer.close)
            if checkpoint:
                trainer.checkpoints.restore(checkpoint)
            nothing_left = step == experiment.clock.total_steps or trainer.stopped_early
            if nothing_left and self.spec.resume_overrides:
                why = "stopped early" if trainer.stopped_early else f"has done its {step} steps"
                key = "early_stop.patience" if trainer.stopped_early else "trainer.epochs or trainer.max_steps"
                raise ConfigError(f"The run {why}, so the overrides would have no effect. Raise {key}.")
        return trainer

    def _begin(self, experiment: Experiment, trainer: Trainer) -> Reporter:
        run, clock, step, monitor = self.run, experiment.clock, trainer.run.step, trainer.monitor
        set_aside(self.damaged)
        rewind_logs(run, step)
        self.console.open(run.log)
        record_start(
            run,
            self.spec,
            self.devices,
            **trainer.progress(),
            **vars(clock),
            monitor=monitor and {"metric": monitor.metric, "mode": monitor.mode},
            world_size=self.group.size,
            threads=self.threads,
            stages=[(s.step, *count_elements(experiment.model, s)) for s in experiment.stages],
            facts=experiment.facts.known,
        )
        if self.preview:
            write_text(run.summary, f"{self.preview.summary}\n")
        log.info(f"Run directory: {run.path}")
        log.info(
            f"{clock.total_steps} steps, {clock.steps_per_epoch} an epoch; {self.group.size} x {self.devices[0]}, "
            f"{self.threads} threads each; {type(trainer.loader).__name__} loader"
        )
        if "total_steps" in self.record:
            self._explain_resume(step, clock.total_steps)
        tracker = self._tracker(step)
        return Reporter(run, tracker, ProgressBar(step, clock.total_steps) if self.console.has_bar else None)

    def _explain_resume(self, step: int, total: int) -> None:
        before = self.record
        log.info(f"Resuming after {step} steps." if step else "No checkpoint to resume from: starting at step 0.")
        if self.spec.resume_overrides:
            log.info(f"Overrides from here on: {' '.join(self.spec.resume_overrides)}")
        if before["total_steps"] != total:
            log.warning(f"The length changes from {before['total_steps']} to {total} steps, and the schedule with it.")
        for name, was, now in (
            ("rank count", before["world_size"], self.group.size),
            ("thread count", before["threads"], self.threads),
            ("torch version", before["provenance"]["versions"]["torch"], versions()["torch"]),
        ):
            if was != now:
                log.warning(f"The {name} was {was} and is {now}: the samples stay the same, the bits do not.")

    def _tracker(self, step: int) -> Tracker:
        try:
            tracker = build_tracker(self.spec.config, self.run.path, step)
        except Exception as error:
            log.warning(f"The logger failed to start, so training goes on without it. {error!r}")
            return Tracker()
        if self.preview:
            self.preview.show(tracker, graph=not self.sharded)
        self.preview = None
        return tracker

    def _end(self, trainer: Trainer, status: str, stopped: int) -> None:
        self.run.update(**trainer.progress(), status=status, ended=timestamp())
        if stopped:
            log.info(f"Interrupted by {signal.Signals(stopped).name} after {trainer.run.step} steps. To continue:")
            log.info(resume_command(self.run.path))
        else:
            log.info(f"Finished after {trainer.run.step} steps: {self.run.weights}")
