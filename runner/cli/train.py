"""Train, sweep, or answer one of Hydra's own flags."""

import argparse
import sys
from pathlib import Path

from hydra.core.utils import JobReturn, JobStatus
from hydra.types import RunMode
from omegaconf import DictConfig

from runner.config.compose import Composer, composer, hydra_callbacks, make_spec, opened
from runner.config.composition.hydra_state import hydra_state
from runner.config.flags import hydra_parser
from runner.config.ignored import ignored_files
from runner.errors import ConfigError
from runner.store.run_dir import refuse_occupied
from runner.system.processes import under_torchrun
from runner.system.terminal import printable


def main(arguments: list[str]) -> int:
    parser = hydra_parser()
    options = parser.parse_intermixed_args(arguments)
    overrides, command = options.overrides, ["runner", *arguments]
    with (
        composer([options.config_dir] if options.config_dir else [], options.config_path, options.config_name) as hydra,
        hydra.explained(overrides),
    ):
        if _answer(hydra, parser, options):
            return 0
        composed = None if options.multirun or "hydra.mode=MULTIRUN" in overrides else hydra.compose(overrides)
        if composed is None or composed.hydra.mode == RunMode.MULTIRUN:
            from runner.cli.multirun import multirun

            return multirun(hydra, overrides)
        composed.hydra.mode = RunMode.RUN
        spec = make_spec(composed, str(composed.hydra.run.dir), command)
    # With several agents, only the ranks together can tell a new run from a restarted one.
    if not under_torchrun() and spec.settings.launcher.max_nodes == 1:
        refuse_occupied(Path(spec.directory), "hydra.run.dir")
    from runner.launch.start import start

    with hydra_state(composed):
        callbacks = hydra_callbacks(composed)
        callbacks.on_run_start(config=composed, config_name=hydra.name)
        callbacks.on_job_start(config=composed, task_function=start)
        code = start(spec)
        callbacks.on_job_end(config=composed, job_return=_job_return(composed, code))
        callbacks.on_run_end(config=composed, config_name=hydra.name, job_return=_job_return(composed, code))
    return code


def _job_return(composed: DictConfig, code: int) -> JobReturn:
    status = JobStatus.FAILED if code else JobStatus.COMPLETED
    return JobReturn(cfg=composed, status=status, _return_value=RuntimeError(f"exit code {code}") if code else None)


def _answer(composed: Composer, parser: argparse.ArgumentParser, options: argparse.Namespace) -> bool:
    """Answer a flag that asks for information, if there is one."""
    hydra, name = composed.hydra, composed.name
    overrides = options.overrides = opened(options.overrides)
    if options.experimental_rerun:
        raise ConfigError("--experimental-rerun loads a pickle. Use `runner resume DIR`.")
    if options.help:
        hydra.app_help(name, parser, options)
    elif options.hydra_help:
        hydra.hydra_help(name, parser, options)
    elif options.cfg:
        hydra.show_cfg(name, overrides, options.cfg, options.package, options.resolve)
        for file, reason in ignored_files([options.config_dir or "conf", "conf"], options.config_path).items():
            print(printable(f"Warning: {file} is ignored: {reason}"), file=sys.stderr)
    elif options.shell_completion:
        hydra.shell_completion(name, overrides)
    elif options.info:
        hydra.show_info(options.info, name, overrides)
    elif options.resolve or options.package:
        raise ConfigError("--resolve and --package go with --cfg. Add --cfg job.")
    else:
        return False
    return True
