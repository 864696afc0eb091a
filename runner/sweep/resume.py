"""Finishing a sweep from the configs that it saved when it began, and adding jobs to a grid."""

import logging
from dataclasses import replace
from pathlib import Path

import yaml

from runner.config.checks import Count, check_value, read_as
from runner.config.settings import SweepSettings
from runner.config.spec import CodeChoice, RunSpec
from runner.config.tree import override_key, under
from runner.errors import ConfigError
from runner.launch.repair import repaired
from runner.mirror.client import KEY as MIRROR
from runner.mirror.client import resumed_sweep_mirrored
from runner.stats.console import logging_to_console
from runner.store.run_dir import RunDir, locked, refuse_running
from runner.store.sweep_record import SharedSteps
from runner.sweep.children import check_jobs, outlines
from runner.sweep.code import prepare_resume
from runner.sweep.directory import SweepDir, status_of
from runner.sweep.ending import conclude, until_stopped
from runner.sweep.halving import check_prunable
from runner.sweep.launcher import require_own_directories
from runner.sweep.pool import finish
from runner.sweep.recompose import compose_further
from runner.sweep.sharing import plan_tree
from runner.sweep.widen import further_jobs, require_grid

log = logging.getLogger(__name__)
_FIXED = ("sweep.over", "sweep.zip", "sweep.prune", "sweep.prune_factor", "sweep.share")
_TRIALS = "hydra.sweeper.n_trials"


def resume_sweep(path: Path, overrides: list[str], code: CodeChoice | None = None, is_fetched: bool = False) -> int:
    """`is_fetched`: the command named the sweep's mirror. With nothing left to train, it then writes nothing there."""
    sweep = SweepDir(path)
    refuse_running(sweep.path)
    with logging_to_console(), locked(sweep.path):
        record, values, of_mirror = sweep.read(), [], []
        for override in overrides:
            key, _, text = override.partition("=")
            if override_key(override) == MIRROR:
                of_mirror.append(override)
            elif key == _TRIALS and "search" in record:
                check_value(key, yaml.safe_load(text), Count)
                record["search"]["n_trials"] = int(text)
            elif key in _FIXED and override != "sweep.prune=null":
                if yaml.safe_load(text) != record["sweep"].get(key.removeprefix("sweep.")):
                    advice = "sweep.prune=null finishes every job." if "prune" in key else "Leave it out."
                    raise ConfigError(
                        f"{key} cannot change once a sweep has begun: its jobs were planned and judged by it. {advice}"
                    )
            elif key.startswith("sweep."):
                record["sweep"][key.removeprefix("sweep.")] = yaml.safe_load(text)
            elif "search" not in record and not under(override_key(key).replace("/", "."), "hydra", "sweep"):
                values.append(override)
            else:
                raise ConfigError(
                    f"{key} cannot change for a sweep: its jobs would no longer be comparable.\n"
                    "A sweep takes sweep.parallel, sweep.fail_fast and sweep.prune=null. A search also takes "
                    f"{_TRIALS}, and a grid takes further values. To change one job, resume its directory."
                )
        settings = read_as("sweep", SweepSettings, record["sweep"])
        planned = [(job, RunDir(job.directory)) for job in sweep.jobs()]
        for _, run in planned:
            if run.status() != "finished":
                refuse_running(run.path)
        jobs = [job for job, run in planned if repaired(run) and run.status() != "finished"]
        new = _new_jobs(sweep, [job for job, _ in planned], values, settings, code) if values else []
        sweep.update(**record)
        prepare_resume(sweep, jobs + new, code)
        left = [job for job in jobs if not (settings.prune and status_of(job) == "pruned")]
        writes = bool(not is_fetched or left or new or sweep.has_trials_left())
        with resumed_sweep_mirrored(sweep.path.absolute(), of_mirror, writes):  # A refused command takes no mirror.
            if new:
                tree = {"tree": record["tree"] + _tree(new, len(planned))} if "tree" in record else {}
                sweep.add(new, **tree)
            if values:
                log.info(f"Jobs added to the sweep's {len(planned)}: {len(new)}.")
            return conclude(sweep, until_stopped(lambda: finish(sweep, settings)))


def _new_jobs(
    sweep: SweepDir, jobs: list[RunSpec], values: list[str], settings: SweepSettings, code: CodeChoice | None
) -> list[RunSpec]:
    """The checked jobs that further values add to a grid. Nothing is written yet."""
    require_grid(sweep, jobs[0])
    if not (further := further_jobs(sweep, jobs, values, settings)):
        return []
    new = compose_further(sweep, jobs, further, code)
    require_own_directories(jobs + new)
    labels = [f"{number} ({job.label(job.overrides)})" for number, job in enumerate(new, len(jobs))]
    check_jobs([replace(job, code="current") for job in new] if code == "current" else new, labels, here=True)
    if settings.prune:
        check_prunable(new + jobs)
    return new


def _tree(new: list[RunSpec], first: int) -> list[SharedSteps]:
    """New jobs share steps only with each other, since the earlier ones are past the steps to pause at."""
    tree = plan_tree(outlines(new))
    for place in tree:
        if place["parent"] is not None:
            place["parent"] += first
    return tree
