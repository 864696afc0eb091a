"""`sweep.prune=halving`: successive halving. Every setting trains up to a step called a rung, and the best go on.

The ranking waits for all settings and reads only their logs, so neither kills nor the order of jobs change it.
"""

import logging
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from runner.config.clock import RUNGS, Clock, Rung
from runner.config.settings import SweepSettings
from runner.config.spec import RunSpec
from runner.config.tree import override_key, select
from runner.errors import ConfigError
from runner.store.record import RunRecord
from runner.store.run_dir import RunDir, Torn
from runner.store.sweep_record import Judgement
from runner.sweep.children import outlines
from runner.sweep.directory import SweepDir, status_of

log = logging.getLogger(__name__)
Candidates = dict[str, list[RunSpec]]  # the jobs that repeat each setting, by the number of the first


def check_prunable(jobs: list[RunSpec]) -> None:
    if len({job.settings.monitor for job in jobs}) > 1:
        raise ConfigError("sweep.prune: the jobs monitor different metrics, so they cannot be ranked. Give them one.")
    job, (first,) = jobs[0], outlines(jobs[:1])
    if first and not first.is_validated:
        raise ConfigError("sweep.prune judges by validation, and data.val is not set. Add a validation set.")
    rung = Rung(0, job.settings.sweep.prune_factor)
    if first and rung.step(first.clock, job.settings.trainer.val_every_steps) == first.clock.total_steps:
        raise ConfigError(
            f"sweep.prune: a job validates only after all of its {first.clock.total_steps} steps, which is too late "
            "to stop it. Set trainer.val_every_steps, ideally to the number of steps divided by the square of "
            "sweep.prune_factor."
        )


def _reached(job: RunSpec, rung: Rung) -> tuple[RunRecord, int] | None:
    """The job's record and the rung's step, if the job has got there or has finished before it."""
    run = RunDir(job.directory)
    try:
        if not run.exists() or "total_steps" not in (record := run.read()):
            return None
    except Torn:
        return None
    clock = Clock(record["total_steps"], record["steps_per_epoch"])
    step = rung.step(clock, select(record["config"], "trainer.val_every_steps", None))
    is_held = record["status"] == "interrupted" and record["step"] == step  # by trainer.stop_at, until it is resumed
    return (record, step) if record["status"] == "finished" or (record["step"] >= step and not is_held) else None


def has_reached(job: RunSpec, rung: Rung) -> bool:
    return _reached(job, rung) is not None


def score(job: RunSpec, rung: Rung) -> float | None:
    """The monitored metric at the rung, or at the end of a run that stopped early before it."""
    if not (reached := _reached(job, rung)) or not (monitor := reached[0].get("monitor")):
        return None
    rows, metric, step = RunDir(job.directory).rows(), monitor["metric"], reached[1]
    return next(reversed([row[metric] for row in rows if metric in row and row["iter"] < step]), None)


def mean_of(values: Sequence[float | None]) -> float | None:
    """The mean of the values that are not None."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


class Halving:
    def __init__(self, sweep: SweepDir, settings: SweepSettings, run_jobs: Callable[[list[RunSpec]], None]) -> None:
        self.sweep, self.settings, self.run_jobs = sweep, settings, run_jobs
        record = sweep.read()
        self.judgements = record.get("judgements", [])
        # A failed trial is not tried again, and a failed job of a grid is, once for each command.
        self.given_up = {job.directory for job in sweep.jobs() if "search" in record and _has_failed(job)}

    def run(self) -> None:
        alive = self._candidates()
        for number in range(RUNGS):
            rung = Rung(number, self.settings.prune_factor)
            judged = {name for each in self.judgements if each["rung"] == number for name in each["scores"]}
            if waiting := {name: jobs for name, jobs in alive.items() if name not in judged}:
                if not self._advance([job for jobs in waiting.values() for job in jobs], rung):
                    return
                self._judge(waiting, rung)
            kept = {name for each in self.judgements if each["rung"] == number for name in each["survivors"]}
            for job in (job for name, jobs in alive.items() if name not in kept for job in jobs):
                if status_of(job) == "paused":
                    RunDir(job.directory).end("pruned")
            alive = {name: jobs for name, jobs in alive.items() if name in kept}
        self._advance([job for jobs in alive.values() for job in jobs], None)

    def _candidates(self) -> Candidates:
        jobs, search = self.sweep.jobs(), self.sweep.read().get("search")
        found: dict[object, list[int]] = {}
        for number, job in enumerate(jobs):
            setting = tuple(each for each in job.overrides if override_key(each) not in self.settings.over)
            found.setdefault(number // len(search.get("repeats", [[]])) if search else setting, []).append(number)
        return {str(numbers[0]): [jobs[number] for number in numbers] for numbers in found.values()}

    def _advance(self, jobs: list[RunSpec], rung: Rung | None) -> bool:
        """Run the jobs up to the rung, or to their end. Return whether each has got there or has failed."""

        def behind() -> list[RunSpec]:
            left = [job for job in jobs if job.directory not in self.given_up and status_of(job) != "unreadable"]
            return [job for job in left if not (has_reached(job, rung) if rung else status_of(job) == "finished")]

        for is_retry in (False, True):  # A job that was killed has not failed by its setting.
            if not (running := [job for job in behind() if not is_retry or _was_killed(job)]):
                break
            self.run_jobs([replace(job, pause_at=rung) for job in running])
            self.given_up |= {job.directory for job in running if _has_failed(job) or (is_retry and _was_killed(job))}
        return not behind()

    def _judge(self, settings: Candidates, rung: Rung) -> None:
        scores = {name: mean_of([score(job, rung) for job in jobs]) for name, jobs in settings.items()}
        begun = (RunDir(job.directory) for jobs in settings.values() for job in jobs if has_reached(job, rung))
        monitors = {(monitor["metric"], monitor["mode"]) for run in begun if (monitor := run.read().get("monitor"))}
        if len(monitors) > 1:
            raise ConfigError(
                f"sweep.prune: the jobs monitor different metrics ({', '.join(sorted(name for name, _ in monitors))}). "
                "To finish them all, resume the sweep with sweep.prune=null."
            )
        if not (known := {name: value for name, value in scores.items() if value is not None}):
            return  # Once what failed them all is fixed, a resume judges them.
        metric, mode = monitors.pop()
        ranked = sorted(known, key=known.__getitem__, reverse=mode == "max")  # Of equals, the earlier job goes on.
        survivors = ranked[: math.ceil(len(scores) / rung.factor)]
        judgement: Judgement = {"rung": rung.number, "scores": scores, "survivors": survivors}
        self.judgements.append(judgement)
        self.sweep.update(judgements=self.judgements)
        log.info(
            f"sweep.prune: {len(survivors)} of {len(scores)} settings continue after rung {rung.number + 1}, with "
            f"{metric} from {known[survivors[0]]:.4g} to {known[survivors[-1]]:.4g}."
        )


def _was_killed(job: RunSpec) -> bool:
    return status_of(job) == "failed" and "was killed by SIG" in (RunDir(job.directory).read()["error"] or "")


def _has_failed(job: RunSpec) -> bool:
    return status_of(job) in ("failed", "diverged") and not _was_killed(job)
