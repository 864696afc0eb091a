"""Finishing a sweep from the configs that it saved when it began."""

from pathlib import Path

import yaml

from runner.config.checks import Count, check_value, read_as
from runner.config.settings import SweepSettings
from runner.config.spec import CodeChoice
from runner.errors import ConfigError
from runner.launch.repair import repaired
from runner.stats.console import logging_to_console
from runner.store.run_dir import RunDir, locked, refuse_running
from runner.sweep.code import prepare_resume
from runner.sweep.directory import SweepDir
from runner.sweep.ending import conclude, until_stopped
from runner.sweep.pool import finish

_FIXED = ("sweep.over", "sweep.prune", "sweep.prune_factor", "sweep.share")
_TRIALS = "hydra.sweeper.n_trials"


def resume_sweep(path: Path, overrides: list[str], code: CodeChoice | None = None) -> int:
    sweep = SweepDir(path)
    refuse_running(sweep.path)
    with logging_to_console(), locked(sweep.path):
        record = sweep.read()
        for override in overrides:
            key, _, text = override.partition("=")
            if key == _TRIALS and "search" in record:
                check_value(key, yaml.safe_load(text), Count)
                record["search"]["n_trials"] = int(text)
            elif key in _FIXED and override != "sweep.prune=null":
                raise ConfigError(
                    f"{key} cannot change once a sweep has begun: its jobs were planned and judged by it. "
                    "sweep.prune=null finishes every job."
                )
            elif key.startswith("sweep."):
                record["sweep"][key.removeprefix("sweep.")] = yaml.safe_load(text)
            else:
                raise ConfigError(
                    f"{key} cannot change for a sweep: its jobs would no longer be comparable.\n"
                    f"A sweep takes sweep.parallel, sweep.fail_fast, sweep.prune=null and, for a search, {_TRIALS}. "
                    "To change one job, resume its directory."
                )
        settings = read_as("sweep", SweepSettings, record["sweep"])
        planned = [(job, RunDir(job.directory)) for job in sweep.jobs()]
        for _, run in planned:
            if run.status() != "finished":
                refuse_running(run.path)
        jobs = [job for job, run in planned if repaired(run) and run.status() != "finished"]
        sweep.update(**record)
        prepare_resume(sweep, jobs, code)
        return conclude(sweep, until_stopped(lambda: finish(sweep, settings)))
