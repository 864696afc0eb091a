"""Rank runs and sweeps, with the mean over repeats."""

import json
import sys

from runner.cli.arguments import add_where, ranking_parser
from runner.report.leaderboard import Leaderboard
from runner.report.markup import latex, markdown
from runner.report.where import find_ranked
from runner.system.terminal import printable


def main(arguments: list[str]) -> int:
    parser = ranking_parser("compare", __doc__)
    add_where(parser)
    parser.add_argument(
        "--column",
        action="append",
        metavar="METRIC",
        help="a metric, or samples, tokens, flops or seconds, to show in place of test/*",
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print the rows as JSON")
    formats.add_argument("--csv", action="store_true", help="print CSV")
    formats.add_argument("--markdown", action="store_true", help="print a Markdown table, with 95%% intervals")
    formats.add_argument("--latex", action="store_true", help="print a LaTeX table, with 95%% intervals")
    options = parser.parse_intermixed_args(arguments)
    runs = find_ranked(options.dirs, options.where)
    board = Leaderboard(runs, options.metric, options.mode, options.best, options.column)
    if options.json:
        print(json.dumps([row.as_json() for row in board.rows], indent=1))
    elif options.csv:
        print(printable(board.csv()), end="")
    elif options.markdown or options.latex:
        print(markdown(board) if options.markdown else latex(board))
        for line in board.remarks():  # They are no part of what is pasted.
            print(printable(line), file=sys.stderr)
    else:
        board.show()
    return 0
