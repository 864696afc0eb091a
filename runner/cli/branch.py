"""Start a new run from another run's checkpoint, with its optimizer and data position. That run is not changed."""

import shutil
from dataclasses import replace

from runner.cli.arguments import add_code_flags, parser_for
from runner.config.paths import empty_folders_removed, innermost_existing
from runner.config.tree import override_key
from runner.errors import ConfigError
from runner.stats.console import logging_to_console
from runner.store.run_dir import RunDir, resume_command
from runner.system.processes import under_torchrun
from runner.system.terminal import printable

_LATER = "Make the branch with --no-start, and then resume it"


def main(arguments: list[str]) -> int:
    parser = parser_for("branch", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run directory")
    parser.add_argument(
        "overrides",
        nargs="*",
        help="config overrides, as for resume. A branch can also change seed, and set hydra.run.dir or hydra.sweep.dir",
    )
    parser.add_argument(
        "--step",
        type=int,
        metavar="N",
        help="branch from the checkpoint after N steps; default: the newest checkpoint. 0 repeats the run without one",
    )
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument(
        "-m", "--multirun", action="store_true", help="make a branch for every combination of the overrides' values"
    )
    ways.add_argument("--no-start", action="store_true", help="only make the directory, for a later resume")
    add_code_flags(parser)
    parser.add_argument("--accept-data", action="store_true", help="continue although the data has changed")
    options = parser.parse_intermixed_args(arguments)
    parent = RunDir(options.run)
    parent.require_steps("checkpoint to branch from")  # A wrong path need not wait for torch.
    if under_torchrun():
        raise ConfigError(f"Every rank would make a branch of its own. {_LATER} under torchrun.")
    if options.accept_data and (options.multirun or options.no_start):
        raise ConfigError("--accept-data is for one run as it starts. Branch once with it, and sweep from that branch.")
    key = "hydra.sweep.dir" if options.multirun else "hydra.run.dir"
    named = [override.partition("=")[2] for override in options.overrides if override_key(override) == key]
    overrides = [override for override in options.overrides if override_key(override) != key]
    from runner.launch.branch import Fork, Repeat, new_directory
    from runner.launch.start import start

    path = new_directory(named[-1] if named else None, key, parent)
    with logging_to_console():
        fork = Repeat(parent) if options.step == 0 else Fork(parent, options.step)
        if options.multirun:
            from runner.sweep.branches import sweep_branches

            return sweep_branches(fork, overrides, path, options.code)
        spec = fork.spec(overrides, str(path))
    if spec.settings.launcher.max_nodes > 1 and not options.no_start:
        raise ConfigError(f"launcher.nnodes: every node would make a branch of its own. {_LATER} on each.")
    with empty_folders_removed(path.parent, innermost_existing(path.parent)):
        fork.make(spec)
        if options.no_start:
            print(printable(resume_command(path)))
            return 0
        # A branch that is refused before its first step leaves nothing behind.
        try:
            code = start(replace(spec, resume_overrides=[], code=options.code, accept_data=options.accept_data))
        except ConfigError:
            shutil.rmtree(path)
            raise
        if code == 2:
            shutil.rmtree(path)
        return code
