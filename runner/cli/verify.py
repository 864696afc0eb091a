"""Train from one checkpoint of a run to the next again, and check that it gives the same bits."""

from runner.cli.arguments import parser_for
from runner.stats.console import logging_to_console
from runner.store.run_dir import RunDir


def main(arguments: list[str]) -> int:
    parser = parser_for("verify", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run directory, which is not changed")
    parser.add_argument("overrides", nargs="*", help="where the data is now, the device, or a secret")
    parser.add_argument("--all", action="store_true", help="every stretch from step 0 on; default: only the last")
    options = parser.parse_intermixed_args(arguments)
    RunDir(options.run).read()  # A wrong path need not wait for torch.
    from runner.audit.rerun import Past
    from runner.audit.verify import verify

    code = 0
    with logging_to_console(to_stderr=True):
        for stretch in verify(Past(options.run, options.overrides), options.all):
            print(stretch, flush=True)
            code |= bool(stretch.problem)
    return code
