"""The HTML report."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader
from plotly.offline import get_plotlyjs

from runner.report.curves import BROKEN
from runner.report.figures import MOST_ROWS, colour, figures, repeat_name, row_name
from runner.report.leaderboard import Leaderboard, Row, text
from runner.report.panels import panels
from runner.report.runs import StoredRun
from runner.system.terminal import shown

_FIRST_ROWS = 12  # of the table, until all are asked for
_MOST_COLUMNS = 2  # of test/ metrics


def render(board: Leaderboard) -> str:
    environment = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters.update(text=text, shown=shown, repeat_name=repeat_name, scored=_scored)
    known = [run for run in board.runs if run.settings]
    first = known[0].settings if known else {}
    shared = {key: value for key, value in first.items() if all(run.settings.get(key) == value for run in known)}
    leader = board.rows[0].runs[0].settings
    differing = [
        (place, [(key, leader.get(key), own.get(key)) for key in leader | own if leader.get(key) != own.get(key)])
        for place, own in enumerate((row.runs[0].settings for row in board.rows[1:MOST_ROWS]), 1)
    ]
    sections = figures(board)
    parts = {trace["meta"]["part"] for figure in sections.get("Curves", ()) for trace in figure["data"]}
    return environment.get_template("page.html").render(
        board=board,
        alone=board.runs[0] if len(board.runs) == 1 else None,
        names=[row_name(place, row) for place, row in enumerate(board.rows)],
        failures=[entry for entry in board.left_out() if entry["status"] not in ("pruned", "paused")],
        sections=sections,
        has_peaks="peaks" in parts,
        panels=panels(board),
        columns=board.columns[:_MOST_COLUMNS],
        shared=shared,
        differing=differing,
        colour=colour,
        broken=BROKEN,
        most_rows=MOST_ROWS,
        first_rows=_FIRST_ROWS,
        plotly=get_plotlyjs(),
    )


def _scored(row: Row, mode: str) -> list[tuple[StoredRun, float | None]]:
    """A row's runs with their values, the best first."""
    ranked = zip(row.counted, row.values, strict=True)
    return [*sorted(ranked, key=lambda pair: pair[1], reverse=mode == "max"), *((run, None) for run in row.unranked)]
