"""Show a run without training it: steps, layers, learning rates, schedules, parameter groups and freezing."""

import argparse
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from runner.cli.arguments import add_config_flags, parser_for
from runner.config.compose import composer, make_spec
from runner.config.ignored import ignored_settings
from runner.config.spec import RunSpec
from runner.stats.console import logging_to_console

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    parser = parser_for("plan", __doc__)
    parser.add_argument("overrides", nargs="*", help="as for training")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--names", action="store_true", help="also list every parameter and class")
    parser.add_argument(
        "--multirun",
        "-m",
        action="store_true",
        help="show a grid's jobs, and the steps that sweep.share would train only once",
    )
    add_config_flags(parser)
    options = parser.parse_intermixed_args(arguments)
    if options.multirun:
        from runner.cli.plan_sweep import show_sweep

        return show_sweep(options)
    spec = dry_spec(options)
    from runner.assembly.lightning.adopt import adopted
    from runner.assembly.plan import make_plan
    from runner.cli.plan_view import show

    with dry_run(spec):
        plan = make_plan(adopted(spec).config, with_summary=not options.json)
    if options.json:
        print(json.dumps(plan.as_json()))
    else:
        show(plan, options.names)
    return 0


def dry_spec(options: argparse.Namespace) -> RunSpec:
    with composer(options.config_dir, options.config_path, options.config_name) as hydra:
        composed = hydra.compose(options.overrides)
        return make_spec(composed, str(composed.hydra.run.dir))


@contextmanager
def dry_run(spec: RunSpec) -> Iterator[None]:
    """Set up imports, paths and the environment as for this run, without making its directory."""
    # Whatever the user's code prints must not get into the JSON.
    with logging_to_console(to_stderr=True), spec.surroundings(dry=True), redirect_stdout(sys.stderr):
        for key, reason in ignored_settings(spec, spec.overrides).items():
            log.warning(f"{key} is ignored: {reason}")
        yield
