"""Running a sweep's jobs on this machine, side by side, each in a process of its own."""

import os
import signal
from collections.abc import Iterable
from dataclasses import replace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from runner.config.settings import SweepSettings
from runner.config.spec import RunSpec
from runner.errors import require
from runner.launch.outcome import record_end
from runner.launch.signals import StopSignals
from runner.store.run_dir import RunDir
from runner.sweep.children import OUTPUT, start_job, warm_up
from runner.sweep.directory import OnEnd, SweepDir, continued, status_of
from runner.sweep.ending import Stopped
from runner.sweep.halving import Halving
from runner.sweep.sharing import Sharing
from runner.sweep.slots import Slot, machine_slots
from runner.sweep.view import JobView
from runner.system.processes import EXIT_OUT_OF_TIME, describe_exit
from runner.system.streams import outlasting_reader


def finish(sweep: SweepDir, settings: SweepSettings) -> None:
    """Run what is left of a new or resumed sweep: by search, by halving, with shared steps, or each job to its end."""

    def run(jobs: Iterable[RunSpec], like: list[RunSpec], on_end: OnEnd = lambda _: None) -> None:
        run_jobs(sweep.path, jobs, like, settings, on_end)

    record = sweep.read()
    if "search" in record:
        require("optuna", "optuna")
        from runner.sweep.search import Search

        search = Search(sweep)
        search.run(run)
        if not (search.rung and search.is_complete()):
            return
    jobs = sweep.jobs()
    if settings.prune:
        Halving(sweep, settings, lambda some: run(some, jobs)).run()
    elif settings.share and "tree" in record:
        sharing = Sharing(jobs, record["tree"])
        run(sharing, jobs, sharing.ended)
    else:
        over = ("finished", "unreadable", *(("failed", "diverged") if "search" in record else ()))
        if unfinished := [job for job in jobs if status_of(job) not in over]:
            run(unfinished, jobs)


def run_jobs(
    root: Path, jobs: Iterable[RunSpec], like: list[RunSpec], settings: SweepSettings, on_end: OnEnd = lambda _: None
) -> None:
    """Run `jobs`, taking the next whenever there is room. `like` are typical ones, which decide how many fit.

    Raises `Stopped` after a signal, or after a failure under `sweep.fail_fast`, once running jobs have saved.
    """
    warm_up(like)
    free = machine_slots(like, settings.parallel)
    waiting, at_once = iter(jobs), len(free)
    running: dict[BaseProcess, tuple[RunSpec, Slot]] = {}
    signalled: set[BaseProcess] = set()
    failed = False
    planned, is_search = jobs if isinstance(jobs, list) else [], "search" in SweepDir(root).read()
    with outlasting_reader(), StopSignals() as stop, JobView(root, planned, None if is_search else like) as view:
        while True:
            stopping = stop.number or (failed and settings.fail_fast and signal.SIGTERM)
            while free and not stopping and (job := next(waiting, None)):
                slot = free.pop(0)
                spec = continued(job)
                running[start_job(replace(spec, threads=slot.threads(spec)), slot.gpus, at_once)] = job, slot
                view.started(job)
            if not running:
                break
            for process in running.keys() - signalled if stopping else ():
                assert process.pid
                os.kill(process.pid, stopping)
                signalled.add(process)
            view.refresh()
            wait([process.sentinel for process in running], timeout=0.1)
            for process in [process for process in running if process.exitcode is not None]:
                job, slot = running.pop(process)
                free.append(slot)
                _record_silent_end(job, process.exitcode or 0, bool(stop.number or stopping))
                failed = failed or RunDir(job.directory).status() in ("failed", "diverged", "unreadable")
                view.ended(job)
                on_end(job)
    if stop.number or (failed and settings.fail_fast):
        raise Stopped(stop.number)


def _record_silent_end(job: RunSpec, code: int, stopping: bool) -> None:
    """Record the failure of a job that ended without recording it, as when it was killed."""
    run = RunDir(job.directory)
    status = run.status()
    if code == 0 and status in ("finished", "paused"):
        return
    stopped = code > 128 or code == EXIT_OUT_OF_TIME
    is_recorded = stopped if status == "interrupted" else status in ("failed", "diverged") and code in (1, 2)
    if is_recorded or (stopping and status == "not started"):
        return
    if not run.exists():
        run.write(job.new_record())
    output = run.path / OUTPUT
    last = output.read_text(errors="replace").splitlines()[-5:] if code > 0 and output.exists() else []
    record_end(run, "failed", "\n".join([f"The job {describe_exit(code)}.", *last]))
