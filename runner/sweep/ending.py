"""The end of a sweep: its leaderboard and its exit code."""

import logging
import os
from collections.abc import Callable

from runner.errors import ConfigError
from runner.report.leaderboard import Leaderboard
from runner.report.runs import find_runs
from runner.store.run_dir import RunDir, resume_command
from runner.sweep.directory import SweepDir
from runner.system.files import write_text
from runner.system.processes import EXIT_OUT_OF_TIME
from runner.system.streams import outlasting_reader

log = logging.getLogger(__name__)


class Stopped(Exception):
    """Carries a signal, or `sweep.fail_fast`, out through Hydra's sweeper."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def until_stopped(run_jobs: Callable[[], object]) -> int:
    """Call `run_jobs`, and return the signal that stopped it, or 0."""
    try:
        run_jobs()
    except Stopped as stop:
        return stop.signal
    return 0


@outlasting_reader()
def conclude(sweep: SweepDir, signal: int) -> int:
    if not sweep.exists() or not sweep.read()["jobs"]:
        return 128 + signal if signal else 1
    inside = sweep.path.is_relative_to(os.getcwd())
    runs = find_runs([os.path.relpath(sweep.path) if inside else sweep.path])
    try:
        board = Leaderboard(runs)
    except ConfigError as error:
        log.warning(f"No leaderboard. {error} `runner compare` takes that flag.")
    else:
        write_text(sweep.path / "leaderboard.csv", board.csv())
        board.show()
    pruned = sum(run.status == "pruned" for run in runs)
    unfinished = sum(run.status != "finished" for run in runs) - pruned
    given_up = sum(run.status in ("failed", "diverged") for run in runs) if "search" in sweep.read() else 0
    if given_up and given_up == unfinished and not signal and not sweep.has_trials_left():
        log.info(f"{given_up} of {len(runs)} jobs failed or diverged, and a search does not retry them: {sweep.path}")
    elif unfinished or signal:
        log.info(f"{unfinished} of {len(runs)} jobs did not finish. To continue:\n{resume_command(sweep.path)}")
    elif pruned:
        done, total = (sum(run.record[key] for run in runs) for key in ("step", "total_steps"))
        saving = f"so the sweep took {done:,} of {total:,} steps"
        log.info(f"{pruned} of {len(runs)} jobs were pruned, {saving}: {sweep.path}")
    else:
        log.info(f"All {len(runs)} jobs finished: {sweep.path}")
    if signal or not unfinished:
        return 128 + signal if signal else 0
    out_of_time = sum(run.status == "interrupted" and RunDir(run.path).out_of_time_mark.exists() for run in runs)
    held = ("paused", "not started", "deleted") if out_of_time else ()  # These wait for the jobs that reached a limit.
    return EXIT_OUT_OF_TIME if out_of_time + sum(run.status in held for run in runs) == unfinished else 1
