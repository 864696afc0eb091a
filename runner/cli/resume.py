"""Continue a run or a sweep from its last checkpoint, in its own directory."""

from dataclasses import replace
from pathlib import Path

from runner.cli.arguments import add_code_flags, parser_for
from runner.config.amend import amend
from runner.config.resume import is_open_to_nodes, resume_spec
from runner.config.spec import RunSpec
from runner.errors import ConfigError
from runner.launch.repair import repair
from runner.mirror.client import code_at_hand, fetch, is_mirror, run_mirrored
from runner.stats.console import logging_to_console
from runner.store.run_dir import SWEEP_FILE, RunDir, refuse_running
from runner.system.processes import under_torchrun
from runner.system.terminal import printable


def main(arguments: list[str]) -> int:
    parser = parser_for("resume", __doc__)
    parser.add_argument("directory", metavar="DIR", help="a run or a sweep, or the URL of its mirror")
    parser.add_argument("overrides", nargs="*", help="key=value, from here on; with a URL, also hydra.run.dir=DIR")
    add_code_flags(parser)
    parser.add_argument("--accept-data", action="store_true", help="continue although the data has changed")
    options = parser.parse_intermixed_args(arguments)
    if is_fetched := is_mirror(options.directory):
        with logging_to_console():
            options.directory, options.overrides = fetch(options.directory, options.overrides)
    options.directory = Path(options.directory)
    if (options.directory / SWEEP_FILE).exists():
        if options.accept_data:
            raise ConfigError(
                "--accept-data is for one run: a sweep's jobs would no longer be comparable. "
                "Resume each job's directory with it."
            )
        from runner.sweep.resume import resume_sweep

        return resume_sweep(options.directory, options.overrides, options.code, is_fetched)
    run = RunDir(options.directory)
    if not (joining := is_open_to_nodes(run)):
        with logging_to_console():
            repair(run)
    record = run.read()
    if not (under_torchrun() or joining):
        refuse_running(run.path)
    spec = resume_spec(str(run.path), record, options.overrides)
    if spec is None:
        if not (is_fetched or under_torchrun()):  # An outage may have outlasted the run.
            with (
                logging_to_console(),
                run_mirrored(amend(RunSpec.from_record(str(run.path), record), options.overrides)),
            ):
                pass
        print(printable(f"{run.path} is finished. A greater trainer.epochs, max_steps or max_tokens extends it."))
        return 0
    spec = replace(spec, code=options.code or code_at_hand(run), accept_data=options.accept_data)
    spec.require_secrets()
    spec.stored_code()  # A refusal need not wait for torch.
    from runner.launch.start import start

    return start(spec)
