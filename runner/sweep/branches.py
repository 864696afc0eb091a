"""`runner branch --multirun`: a sweep whose jobs all begin at one checkpoint."""

import logging
from dataclasses import replace
from pathlib import Path

import yaml

from runner.config.checks import read_as
from runner.config.grid import grid, read_columns
from runner.config.settings import SweepSettings
from runner.config.spec import CodeChoice
from runner.config.tree import override_key, under
from runner.launch.branch import Fork
from runner.mirror.client import sweep_mirrored
from runner.store.run_dir import locked
from runner.sweep.children import check_jobs
from runner.sweep.code import todays_code
from runner.sweep.directory import SweepDir
from runner.sweep.ending import conclude, until_stopped
from runner.sweep.pool import run_jobs

log = logging.getLogger(__name__)


def sweep_branches(fork: Fork, overrides: list[str], path: Path, code: CodeChoice | None) -> int:
    own = [override for override in overrides if under(override_key(override), "sweep")]
    given = {override_key(o).removeprefix("sweep."): yaml.safe_load(o.partition("=")[2]) for o in own}
    settings = read_as("sweep", SweepSettings, given)
    settings.require_plain(
        "for branches, which already share their parent's steps and begin after the rounds of pruning"
    )
    combinations = grid(read_columns([override for override in overrides if override not in own]), settings.zip)
    jobs = [replace(fork.spec(each, str(path / str(n))), in_sweep=True) for n, each in enumerate(combinations)]
    checked = [replace(job, code=code, code_from=str(fork.parent.path), in_sweep=False) for job in jobs]
    keep_code = (fork.stored_code() or stored).share if (stored := checked[0].stored_code()) else todays_code(jobs)
    check_jobs(checked, [f"{n} ({job.label(combinations[n])})" for n, job in enumerate(jobs)], here=True)
    sweep = SweepDir(path)
    with locked(sweep.path):
        keep_code(sweep.path)
        for job in jobs:
            fork.make(job)
        sweep.add(jobs, sweep=vars(settings))
        log.info(f"Sweep directory: {sweep.path}")
        with sweep_mirrored(sweep.path, jobs[0].settings.checkpoint.mirror, jobs[0].env):
            return conclude(sweep, until_stopped(lambda: run_jobs(sweep.path, jobs, jobs, settings)))
