"""Write a report on runs and sweeps, as one HTML page that opens offline."""

from pathlib import Path

from runner.cli.arguments import add_where, check_suffix, ranking_parser
from runner.errors import ConfigError, require
from runner.report.leaderboard import Leaderboard
from runner.report.spent import QUANTITIES
from runner.report.where import find_ranked
from runner.system.files import write_text
from runner.system.terminal import printable


def main(arguments: list[str]) -> int:
    parser = ranking_parser("report", __doc__)
    add_where(parser)
    parser.add_argument(
        "--x", choices=("step", *QUANTITIES), default="step", help="what the curves are drawn against; default: step"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the HTML file to write; default: report.html in the first DIR",
    )
    options = parser.parse_intermixed_args(arguments)
    advice = "A report is an HTML page, so give a name that ends in .html. A browser can print it to PDF."
    check_suffix(options.output, (".html", ".htm"), advice)
    for module in ("plotly", "jinja2"):
        require(module, "report")
    from runner.report.page import render

    board = Leaderboard(find_ranked(options.dirs, options.where), options.metric, options.mode, options.best)
    output = options.output or Path(options.dirs[0], "report.html")
    if output.is_dir():
        raise ConfigError(f"--output: {output} is a folder. Name a file, such as {output / 'report.html'}.")
    write_text(output, render(board, options.x))
    print(printable(str(output)))
    return 0
