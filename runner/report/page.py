"""The HTML report."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader
from plotly.offline import get_plotlyjs

from runner.errors import ConfigError
from runner.report.curves import BROKEN, Across
from runner.report.figures import MOST_ROWS, colour, figures, repeat_name, row_name
from runner.report.leaderboard import Leaderboard, Row, label_columns, text
from runner.report.panels import panels
from runner.report.rows import LACKING
from runner.report.runs import StoredRun
from runner.system.terminal import shown

_FIRST_ROWS = 12  # of the table, until all are asked for
_MOST_COLUMNS = 2  # of test/ metrics


def render(board: Leaderboard, x: str = "step") -> str:
    """The page for these runs. Its curves are drawn against `x`: step, samples, tokens, flops or seconds."""
    environment = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters.update(text=text, shown=shown, repeat_name=repeat_name, scored=_scored)
    known = [run for run in board.runs if run.settings]
    first = known[0].settings if known else {}
    shared = dict(pair for pair in first.items() if all(pair in run.settings.items() for run in known))
    leader = board.rows[0].runs[0].settings
    differing = [
        (place, [(key, leader.get(key, LACKING), own.get(key, LACKING)) for key in _differing(leader, own)])
        for place, own in enumerate((row.runs[0].settings for row in board.rows[1:MOST_ROWS]), 1)
    ]
    sections = figures(board, across := Across(x))
    if across.unknown and "Curves" not in sections:
        raise ConfigError(f"--x {x}: no run can be drawn against it. {' '.join(across.notes())} Choose another --x.")
    parts = {trace["meta"]["part"] for figure in sections.get("Curves", ()) for trace in figure["data"]}
    return environment.get_template("page.html").render(
        board=board,
        alone=board.runs[0] if len(board.runs) == 1 else None,
        names=[row_name(place, row) for place, row in enumerate(board.rows)],
        failures=[entry for entry in board.left_out() if entry["status"] not in ("pruned", "paused")],
        sections=sections,
        undrawn=across.notes(),
        labels=[name for name, _ in label_columns(board.rows)],
        lacking=LACKING,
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


def _differing(first: dict[str, object], second: dict[str, object]) -> list[str]:
    return [key for key in first | second if first.get(key) != second.get(key)]


def _scored(row: Row, mode: str) -> list[tuple[StoredRun, float | None]]:
    """A row's runs with their values, the best first."""
    ranked = zip(row.counted, row.values, strict=True)
    return [*sorted(ranked, key=lambda pair: pair[1], reverse=mode == "max"), *((run, None) for run in row.unranked)]
