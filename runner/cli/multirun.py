"""`--multirun`: Hydra's sweeper, in a locked directory, followed by a leaderboard."""

import logging
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.checks import check_value
from runner.config.compose import Composer, in_one_batch, is_grid, opened
from runner.config.composition.hydra_state import hydra_state
from runner.config.grid import zip_in, zipped_keys
from runner.config.paths import empty_folders_removed, innermost_existing
from runner.errors import ConfigError, first_line, require
from runner.mirror.client import sweep_mirrored
from runner.stats.console import logging_to_console
from runner.store.run_dir import locked, refuse_occupied
from runner.sweep.cluster import cluster_job
from runner.sweep.directory import SweepDir
from runner.sweep.ending import conclude, until_stopped
from runner.sweep.launcher import Delegating, SweepLauncher
from runner.system.processes import under_torchrun

log = logging.getLogger(__name__)


def multirun(hydra: Composer, overrides: list[str]) -> int:
    if under_torchrun():
        raise ConfigError("--multirun starts ranks itself. Run it without torchrun, and set launcher.nproc.")
    if any(override.startswith("hydra/launcher=submitit") for override in overrides):
        require("hydra_plugins.hydra_submitit_launcher", "slurm")
    config = hydra.compose(overrides, RunMode.MULTIRUN)
    config.hydra.mode = RunMode.MULTIRUN
    if any(override.startswith("hydra.run.dir=") for override in overrides):
        raise ConfigError("hydra.run.dir does not apply to --multirun. Set hydra.sweep.dir.")
    sweep = SweepDir(Path(str(config.hydra.sweep.dir)))
    refuse_occupied(sweep.path, "hydra.sweep.dir")
    callbacks = hydra.callbacks(config)
    context = HydraContext(config_loader=hydra.hydra.config_loader, callbacks=callbacks)
    with logging_to_console(), empty_folders_removed(sweep.path, innermost_existing(sweep.path)), locked(sweep.path):
        refuse_occupied(sweep.path, "hydra.sweep.dir")
        try:
            callbacks.on_multirun_start(config=config, config_name=hydra.name)
            sweeper = Plugins.instance().instantiate_sweeper(
                config=config, hydra_context=context, task_function=cluster_job
            )
            _supervise(sweeper, context, config)
            of_jobs = [o for o in opened(overrides) if not o.lstrip("+~").startswith(("hydra.", "hydra/"))]
            with _mirrored(sweep, config):
                stopped = until_stopped(lambda: sweeper.sweep(arguments=of_jobs))
                with hydra_state(config):
                    callbacks.on_multirun_end(config=config, config_name=hydra.name)
                return conclude(sweep, stopped)
        finally:
            if not sweep.exists():  # It was refused before any job began.
                for name in ("multirun.yaml", ".lock"):
                    (sweep.path / name).unlink(missing_ok=True)


def _mirrored(sweep: SweepDir, config: DictConfig) -> AbstractContextManager[None]:
    try:
        with hydra_state(config):
            url = OmegaConf.select(config, "checkpoint.mirror")
        env = {name: str(value) for name, value in config.hydra.job.env_set.items()} if url else {}
    except OmegaConfBaseException as error:
        raise ConfigError(f"checkpoint.mirror: a sweep has one URL for all jobs. {first_line(error)}") from error
    check_value("checkpoint.mirror", url, str | None)
    return sweep_mirrored(sweep.path, url, env)


def _supervise(sweeper: Sweeper, context: HydraContext, config: DictConfig) -> None:
    """Have every job checked and recorded before it starts, whichever launcher runs it."""
    holder: Any = getattr(sweeper, "sweeper", sweeper)  # Hydra's plugins wrap an inner sweeper, with the launcher.
    launcher = getattr(holder, "launcher", None)
    if isinstance(launcher, SweepLauncher):
        if in_one_batch(sweeper):  # `resume` would not know of later batches, and our launcher checks the jobs.
            log.warning("hydra.sweeper.max_batch_size is ignored: sweep.parallel limits the jobs that run at once.")
    elif launcher is not None:
        holder.launcher = Delegating(launcher)
        holder.launcher.setup(hydra_context=context, task_function=cluster_job, config=config)
    if is_grid(sweeper):
        holder.launcher.zipped = zipped_keys(config)
        zip_in(sweeper, holder.launcher.zipped)
