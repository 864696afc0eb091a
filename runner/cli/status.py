"""Show running, stalled and finished runs, with step, loss and time left."""

import json
import os

from runner.cli.arguments import add_where, parser_for
from runner.report.status import chosen, states
from runner.report.status_view import as_text, watch


def main(arguments: list[str]) -> int:
    parser = parser_for("status", __doc__)
    parser.add_argument("dirs", metavar="DIR", nargs="*", help="runs, sweeps, or folders of them (default: outputs)")
    add_where(parser)
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument("--json", action="store_true", help="print the rows as JSON")
    ways.add_argument("--watch", action="store_true", help="keep the table up to date until the runs have ended")
    options = parser.parse_intermixed_args(arguments)
    if options.watch:
        watch(options.dirs or ["outputs"], options.where)
        return 0
    directories = options.dirs or list(filter(os.path.isdir, ["outputs"]))
    found = chosen(states(directories), directories, options.where)
    if options.json:
        print(json.dumps(list(map(vars, found)), indent=1))
    else:
        print(as_text(found, options.dirs or ["outputs"], options.where))
    return 0
