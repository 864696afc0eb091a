"""Look for mistakes that train without an error, in a few steps that leave no run directory."""

import json

from runner.cli.arguments import add_config_flags, parser_for
from runner.config.compose import composer, make_spec
from runner.config.spec import RunSpec
from runner.stats.console import logging_to_console


def main(arguments: list[str]) -> int:
    parser = parser_for("check", __doc__)
    parser.add_argument("overrides", nargs="*", help="as for training")
    parser.add_argument("--json", action="store_true", help="print one JSON list")
    add_config_flags(parser)
    options = parser.parse_intermixed_args(arguments)

    def spec_in(directory: str) -> RunSpec:
        with composer(options.config_dir, options.config_path, options.config_name) as hydra:
            return make_spec(hydra.compose(options.overrides), directory)

    from runner.audit.check.check import check

    with logging_to_console(to_stderr=True):
        found = check(spec_in)
    print(json.dumps(found.as_json()) if options.json else found)
    return 0 if found else 1
