"""The Hydra launcher: it composes, checks and records a batch of jobs, then runs them."""

import logging
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.config.compose import failure_of, make_spec, reusing
from runner.config.composition.hydra_state import hydra_state
from runner.config.grid import require_zipped
from runner.config.ignored import ignored_settings
from runner.config.secrets import masked_hydra, refer_to_copies
from runner.config.spec import RunSpec
from runner.config.tree import ABSENT, flatten, select
from runner.errors import ConfigError, suggestion
from runner.store.provenance.copies import latest_copy
from runner.sweep.code import todays_code
from runner.sweep.directory import OnEnd, SweepDir, objective
from runner.system.files import write_text
from runner.system.progress import counted

log = logging.getLogger(__name__)


def job_spec(config: DictConfig, sweep: Path) -> RunSpec:
    with hydra_state(config):
        directory = os.path.join(sweep, str(config.hydra.sweep.subdir))
    return replace(make_spec(config, directory), in_sweep=True)


def require_own_directories(jobs: list[RunSpec]) -> None:
    if len({os.path.abspath(job.directory) for job in jobs}) < len(jobs):
        raise ConfigError("hydra.sweep.subdir gives several jobs one directory. Put ${hydra.job.num} in it.")


class SweepLauncher:
    runs_here = True  # whether the jobs run on this machine
    zipped: list[str] | None = None  # the keys that a grid's sweeper has paired

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.context, self.task_function, self.config = hydra_context, task_function, config
        refer_to_copies(config)  # before a sweeper writes multirun.yaml
        self.sweep = SweepDir(Path(str(config.hydra.sweep.dir)))

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        # Hydra imports this module at every start, and only a sweep needs these.
        from runner.sweep.children import outlines
        from runner.sweep.pool import finish
        from runner.sweep.sharing import plan_tree, steps_saved

        configs, jobs = [], []
        with reusing(self.context.config_loader):
            for index in counted(len(job_overrides), "Composing the jobs' configs"):
                configs.append(self.compose(job_overrides[index], initial_job_idx + index))
                jobs.append(self.spec(configs[-1]))
        require_own_directories(jobs)
        keep_code = None if latest_copy(self.sweep.path) else todays_code(jobs)
        self.check(jobs, [f"{initial_job_idx + n} ({job.label(job_overrides[n])})" for n, job in enumerate(jobs)])
        if keep_code:
            keep_code(self.sweep.path)
        if any(job.typed_secrets() for job in jobs):
            self.save_config(jobs)
        settings = jobs[0].settings.sweep
        if initial_job_idx:
            settings.require_plain("with a sweeper that launches its jobs in several batches")
        tree = plan_tree(outlines(jobs)) if settings.share else None
        self.sweep.add(jobs, sweep=vars(settings), **({"tree": tree} if tree else {}))
        log.info(f"Sweep directory: {self.sweep.path}")
        if tree:
            log.info(f"sweep.share: {steps_saved(tree)}")
        for config in configs if self.runs_here else ():
            with hydra_state(config):
                self.context.callbacks.on_job_start(config=config, task_function=self.task_function)
        if settings.prune or settings.share:
            finish(self.sweep, settings)
        else:
            self.run(jobs, jobs, first=initial_job_idx)
        # A sweeper ends at the first job that it is told has failed, so a failure is a result of NaN.
        results = []
        for overrides, config, job in zip(job_overrides, configs, jobs, strict=True):
            result = JobReturn(list(overrides), config, working_dir=job.directory, status=JobStatus.COMPLETED)
            results.append(result)
            result.return_value = math.nan if (value := objective(job)) is None else value
            if self.runs_here:
                with hydra_state(config):
                    self.context.callbacks.on_job_end(config=config, job_return=result)
        return results

    def save_config(self, jobs: list[RunSpec]) -> None:
        """Write multirun.yaml, with no secret among its overrides."""
        content: Any = OmegaConf.to_container(self.config, enum_to_str=True)
        secrets = {secret: shown for job in jobs for secret, shown in job.secret_values().items()}
        content["hydra"] = masked_hydra(content["hydra"], secrets)
        write_text(self.sweep.path / "multirun.yaml", OmegaConf.to_yaml(content))

    def compose(self, overrides: Sequence[str], number: int) -> DictConfig:
        config = self.context.config_loader.load_sweep_config(self.config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        return config

    def spec(self, config: DictConfig) -> RunSpec:
        return job_spec(config, self.sweep.path)

    def check(self, jobs: list[RunSpec], labels: list[str]) -> str | None:
        """Raise for a bad config. Return which way `monitor.metric` is better, if that is known yet."""
        from runner.sweep.children import check_jobs
        from runner.sweep.halving import check_prunable

        settings = jobs[0].settings.sweep
        require_zipped(jobs, self.zipped)
        for key in settings.over:
            if all(select(job.config, key) is ABSENT and key not in job.choices for job in jobs) and key != "data.fold":
                advice = suggestion(key, flatten(jobs[0].config))
                raise ConfigError(f'sweep.over: the config has no key "{key}". {advice}')
        if any(job.settings.sweep != settings for job in jobs):
            raise ConfigError("sweep.* are keys of the whole sweep. Give each one value.")
        if not self.runs_here:
            settings.require_plain("with a launcher that hands the jobs to a cluster, where they cannot be paused")
        mode = check_jobs(jobs, labels, self.runs_here)
        if settings.prune:
            check_prunable(jobs)
        for key, reason in dict.fromkeys(x for job in jobs for x in ignored_settings(job, job.overrides).items()):
            log.warning(f"{key} is ignored: {reason}")
        return mode

    def run(self, jobs: Iterable[RunSpec], like: list[RunSpec], on_end: OnEnd = lambda _: None, first: int = 0) -> None:
        from runner.sweep.pool import run_jobs

        run_jobs(self.sweep.path, jobs, like, like[0].settings.sweep, on_end)


class Delegating(SweepLauncher):
    """Checks and records jobs in the same way, and has another launcher, such as submitit's, run them."""

    runs_here = False

    def __init__(self, other: Launcher) -> None:
        self.other = other

    def run(self, jobs: Iterable[RunSpec], like: list[RunSpec], on_end: OnEnd = lambda _: None, first: int = 0) -> None:
        parallel = like[0].settings.sweep.parallel
        size = len(jobs) if isinstance(jobs, list) else parallel if isinstance(parallel, int) else 1
        waiting = iter(jobs)
        while batch := list(islice(waiting, size)):
            self._launch(batch, first)
            first += len(batch)
            for job in batch:
                on_end(job)

    def _launch(self, batch: list[RunSpec], first: int) -> None:
        from runner.sweep.cluster import awaiting_all_jobs

        kind = type(self.other)
        try:
            with awaiting_all_jobs() if "hydra_submitit_launcher" in kind.__module__ else nullcontext():
                results = self.other.launch([job.overrides for job in batch], initial_job_idx=first)
        except Exception as error:  # The jobs' own directories say what became of each.
            log.warning(f"{kind.__name__} reports: {error}")
            return
        for number, result in enumerate(results, first):
            if result.status is JobStatus.FAILED:
                log.warning(f"{kind.__name__} reports of job {number}: {failure_of(result)}")
