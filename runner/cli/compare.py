"""Rank runs and sweeps, with the mean over repeats."""

import json

from runner.cli.arguments import add_where, ranking_parser
from runner.report.leaderboard import Leaderboard
from runner.report.where import find_matching
from runner.system.terminal import printable


def main(arguments: list[str]) -> int:
    parser = ranking_parser("compare", __doc__)
    add_where(parser)
    parser.add_argument("--column", action="append", metavar="METRIC", help="a metric to show in place of test/*")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print the rows as JSON")
    formats.add_argument("--csv", action="store_true", help="print CSV")
    options = parser.parse_intermixed_args(arguments)
    runs = find_matching(options.dirs, options.where)
    board = Leaderboard(runs, options.metric, options.mode, options.best, options.column)
    if options.json:
        print(json.dumps([row.as_json() for row in board.rows], indent=1))
    elif options.csv:
        print(printable(board.csv()), end="")
    else:
        board.show()
    return 0
