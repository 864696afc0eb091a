"""Rank runs and sweeps, with the mean over repeats."""

import json

from runner.cli.arguments import ranking_parser
from runner.report.leaderboard import Leaderboard
from runner.report.runs import find_runs
from runner.system.terminal import printable


def main(arguments: list[str]) -> int:
    parser = ranking_parser("compare", __doc__)
    parser.add_argument("--column", action="append", metavar="METRIC", help="a metric to show in place of test/*")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print the rows as JSON")
    formats.add_argument("--csv", action="store_true", help="print CSV")
    options = parser.parse_intermixed_args(arguments)
    board = Leaderboard(find_runs(options.dirs), options.metric, options.mode, options.best, options.column)
    if options.json:
        print(json.dumps([row.as_json() for row in board.rows], indent=1))
    elif options.csv:
        print(printable(board.csv()), end="")
    else:
        board.show()
    return 0
