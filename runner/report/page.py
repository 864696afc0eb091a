"""The HTML report."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader
from plotly.offline import get_plotlyjs

from runner.report.figures import MOST_ROWS, colour, figures
from runner.report.leaderboard import Leaderboard, text
from runner.terminal import shown


def render(board: Leaderboard) -> str:
    environment = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters.update(text=text, shown=shown)
    known = [run for run in board.runs if run.settings]
    first = known[0].settings if known else {}
    shared = {key: value for key, value in first.items() if all(run.settings.get(key) == value for run in known)}
    leader = board.rows[0].runs[0].settings
    differing = [
        (place, [(key, leader.get(key), own.get(key)) for key in leader | own if leader.get(key) != own.get(key)])
        for place, own in enumerate((row.runs[0].settings for row in board.rows[1:MOST_ROWS]), 2)
    ]
    return environment.get_template("page.html").render(
        board=board,
        failures=board.left_out(),
        sections=figures(board),
        shared=shared,
        differing=differing,
        colour=colour,
        most_rows=MOST_ROWS,
        plotly=get_plotlyjs(),
    )
