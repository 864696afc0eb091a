"""Train, sweep, or answer one of Hydra's own flags."""

import sys
from pathlib import Path

from hydra.core.utils import JobReturn, JobStatus
from hydra.types import RunMode

from runner.cli.arguments import hydra_parser
from runner.config.compose import composer, make_spec
from runner.config.composition.hydra_state import hydra_state
from runner.config.ignored import ignored_files
from runner.errors import ConfigError
from runner.store.run_dir import refuse_occupied
from runner.system.processes import under_torchrun
from runner.system.terminal import printable


def main(arguments: list[str]) -> int:
    parser = hydra_parser()
    options = parser.parse_intermixed_args(arguments)
    overrides, command = options.overrides, ["runner", *arguments]
    if options.experimental_rerun:
        raise ConfigError("--experimental-rerun loads a pickle. Use `runner resume DIR`.")
    with composer(options.config_dir, options.config_path, options.config_name) as hydra, hydra.explained(overrides):
        if hydra.answer(parser, options):
            unread = ignored_files([*options.config_dir, "conf"], options.config_path) if options.cfg else {}
            for file, reason in unread.items():
                print(printable(f"Warning: {file} is ignored: {reason}"), file=sys.stderr)
            return 0
        if options.resolve or options.package:
            raise ConfigError("--resolve and --package go with --cfg. Add --cfg job.")
        composed = None if options.multirun or "hydra.mode=MULTIRUN" in overrides else hydra.compose(overrides)
        if composed is None or composed.hydra.mode == RunMode.MULTIRUN:
            from runner.cli.multirun import multirun

            return multirun(hydra, overrides)
        composed.hydra.mode = RunMode.RUN
        spec = make_spec(composed, str(composed.hydra.run.dir), command)
    # On several nodes, only the ranks together can tell a new run from a restarted one.
    if not under_torchrun() and spec.settings.launcher.max_nodes == 1:
        refuse_occupied(Path(spec.directory), "hydra.run.dir")
    from runner.launch.start import start

    with hydra_state(composed):
        callbacks = hydra.callbacks(composed)
        callbacks.on_run_start(config=composed, config_name=hydra.name)
        callbacks.on_job_start(config=composed, task_function=start)
        code = start(spec)
        result = JobReturn(cfg=composed, status=JobStatus.FAILED if code else JobStatus.COMPLETED)
        result.return_value = RuntimeError(f"exit code {code}") if code else None
        callbacks.on_job_end(config=composed, job_return=result)
        callbacks.on_run_end(config=composed, config_name=hydra.name, job_return=result)
    return code
