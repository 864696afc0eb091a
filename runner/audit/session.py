"""One rank's part in a rerun. It is a resume that writes no log, and tells a watcher of each step."""

import logging
import pickle
import sys
from collections.abc import Mapping
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from runner.assembly.assemble import Assembly
from runner.engine.callbacks import Call
from runner.engine.loop import train
from runner.engine.run import Run
from runner.engine.stopping import Requests, Stop
from runner.engine.trainer import Trainer
from runner.errors import ConfigError, Diverged, listed
from runner.launch.session import Session
from runner.launch.signals import StopSignals
from runner.parallel.hardware import device_type
from runner.stats.console import ProgressBar
from runner.stats.reporter import Reporter, Tracker
from runner.system.progress import Ticker

log = logging.getLogger(__name__)
RESULT = "rerun.pickle"  # in the scratch directory, from the leader to the process that has started it


class Watcher(Protocol):
    """It is pickled for each rank, and all ranks make the same calls."""

    def attach(self, assembly: Assembly, job: "Job") -> None:
        """Before the first step. `assembly.trainer.train_step.watchers` is the place to see each step."""

    def finish(self) -> Any:
        """After the last step. Nothing is saved any more, so it may change the run. The leader's result is kept."""


@dataclass
class Job:
    start: int
    stop: int
    watcher: Watcher | None
    saves: bool  # a checkpoint at `stop`
    new_callbacks: list[str]  # those that the run did not have
    said: set[str]  # warnings that earlier reruns have given


@dataclass
class Leg:
    losses: dict[int, float] = field(default_factory=dict)
    logged: list[dict[str, float]] = field(default_factory=list)
    said: set[str] = field(default_factory=set)
    result: Any = None


class _Listener(Reporter):
    def __init__(self, leg: Leg, tracker: Tracker, bar: ProgressBar | None, stop: int) -> None:
        super().__init__(None, tracker, bar)
        self.leg, self.stop, self.ticker = leg, stop, Ticker()

    def step_losses(self, losses: Mapping[int, float]) -> None:
        self.leg.losses |= losses

    def values(self, step: int, values: dict[str, float]) -> None:
        self.leg.logged.append(values | {"iter": step})
        self.tracker.call("scalars", step, values)

    def advance(self, step: int) -> None:
        super().advance(step)
        if not self.bar:
            self.ticker.say(f"Step {step:,} of {self.stop:,}.")


@dataclass
class RerunSession(Session):
    job: Job = field(kw_only=True)

    def train(self, stop: StopSignals) -> int:
        # The run has said all that once. What users' code prints must not get into the JSON.
        self.console.to_stderr = True
        self.console.addFilter(lambda record: record.name in (__name__, Ticker.__module__))
        with ExitStack() as stack:
            if not getattr(self.job.watcher, "is_interactive", False):
                stack.enter_context(redirect_stdout(sys.stderr))
            return super().train(stop)

    def _prepare_to_resume(self, trainer: Trainer) -> None:
        if trainer.run.step != self.job.start:
            raise ConfigError(f"The checkpoint after {self.job.start} steps in {self.run.path} is damaged.")
        trainer.run.stop_reason = None  # The run went on from here, so a resume has overruled it.

    def _run(self, assembly: Assembly, trainer: Trainer, stop: StopSignals, deadline: float) -> int:
        job, leg, is_leader = self.job, Leg(), self.group.leader
        for reason in self._doubts(trainer):
            leg.said.add(message := f"These steps may not repeat exactly, because {reason}.")
            if message not in job.said:
                log.warning(message)
        trainer.checkpoints.only_after = job.stop if job.saves else -1
        trainer.tester, endings = None, trainer.callbacks.calls["at_end"]
        trainer.callbacks.calls["at_end"], assembly.preview = {}, None
        if job.watcher:
            job.watcher.attach(assembly, job)
        has_bar = is_leader and self.console.has_bar and not getattr(job.watcher, "is_interactive", False)
        tracker = self._tracker(assembly, job.start) if is_leader else Tracker()
        reporter = _Listener(leg, tracker, ProgressBar(job.start, job.stop) if has_bar else None, job.stop)
        requests = Requests(self.group, lambda: stop.number, None, pause_at=job.stop, every_step=True)
        try:
            with suppress(Diverged):  # That is what there is to look at.
                if train(trainer, reporter, requests) is Stop.SIGNAL:
                    return 128 + requests.signal
            requests.finish()
            self._end_new_callbacks(endings, trainer.run)
        finally:
            trainer.checkpoints.close()
            reporter.close("finished")
        reporter.tracker = Tracker()
        leg.result = job.watcher.finish() if job.watcher else None
        if is_leader:
            (self.run.path / RESULT).write_bytes(pickle.dumps(leg))
        self.group.gather(None)
        return 0

    def _end_new_callbacks(self, endings: Mapping[str, Call], run: Run) -> None:
        for name in self.job.new_callbacks:
            if call := endings.get(f"at_end/{name}"):
                call(run)
        if run.journal:
            run.journal.flush()

    def _doubts(self, trainer: Trainer) -> list[str]:
        settings, record = self.spec.settings.trainer, self.record
        devices = [*(turn.get("devices") for turn in record["resumes"]), record["provenance"].get("devices")]
        unsaved = record["attributes"]["unsaved"] if "attributes" in record and self.job.start else []
        changed = [f"data.{change['split']}" for change in self.data.changed]
        doubts = {
            trainer.why_inexact: bool(trainer.why_inexact),
            f"no checkpoint holds {listed(unsaved)}": bool(unsaved),
            f"{listed(changed)} has changed since": bool(changed),
            f"the run had {record['world_size']} processes": self.group.size != record["world_size"]
            and not settings.slices,
            f"the run was on another device than {self.devices[0]}": not any(
                self.devices[0] in names for names in devices if names
            ),
            "the run did not have trainer.deterministic=true": device_type(self.spec.settings) != "cpu"
            and not settings.deterministic,
        }
        return [reason for reason, applies in doubts.items() if reason and applies]
