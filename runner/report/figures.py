"""The report's Plotly figures."""

import html
import json
from collections import defaultdict
from typing import Any

import plotly.graph_objects as go
from plotly.colors import qualitative

from runner.report.leaderboard import Leaderboard, Row, text

MOST_ROWS = 24  # settings whose curves are drawn
_MOST_POINTS = 500
Point = tuple[int, float]


def figures(board: Leaderboard) -> dict[str, list[dict[str, Any]]]:
    """The figures of each section of the page."""
    rows = board.rows[:MOST_ROWS]
    sections = {
        "Curves": _curves(board, rows),
        "Metric against each setting": [_against(board, key) for key in board.keys] if board.rows[0].values else [],
        "Freezing": _freezing(rows),
    }
    return {name: [json.loads(figure.to_json()) for figure in found] for name, found in sections.items() if found}


def colour(index: int) -> str:
    return (qualitative.D3 + qualitative.Dark24)[index % 34]


def thinned(points: list[Point]) -> list[Point]:
    """At most about `_MOST_POINTS`: the ends, and the lowest and highest of each stretch, so spikes stay."""
    if len(points) <= _MOST_POINTS:
        return points
    stride = -(-2 * len(points) // _MOST_POINTS)
    stretches = (points[start : start + stride] for start in range(0, len(points), stride))
    extremes = {pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)}
    return sorted(extremes | {points[0], points[-1]})


def _curves(board: Leaderboard, rows: list[Row]) -> list[go.Figure]:
    traces: dict[str, list[go.Scatter]] = defaultdict(list, {board.metric: [], "loss": []})
    for index, row in enumerate(rows):
        for run in row.runs:
            series: dict[str, list[Point]] = defaultdict(list)
            for logged in run.series():
                for name, value in logged.items():
                    if value is not None and (name in ("loss", "lr") or name.startswith("val/")):
                        series[name].append((logged["iter"], value))
            for name, points in series.items():
                steps, values = zip(*thinned(points), strict=True)
                mode = "lines+markers" if len(steps) < 5 else "lines"
                traces[name].append(go.Scatter(x=steps, y=values, mode=mode, **_style(index, row)))
    return [_figure(name, "step", found) for name, found in traces.items() if found]


def _against(board: Leaderboard, key: str) -> go.Figure:
    ranked = [(index, row) for index, row in enumerate(board.rows) if row.values]
    values = [row.config[key] for _, row in ranked]
    numeric = all(type(value) in (int, float) for value in values)
    trace = go.Scatter(
        x=values if numeric else [_safe(text(value)) for value in values],
        y=[row.mean for _, row in ranked],
        error_y={"array": [row.std or 0 for _, row in ranked], "color": "#aaa", "thickness": 1},
        marker={"size": 9, "color": [colour(index) if index < MOST_ROWS else "#999" for index, _ in ranked]},
        hovertext=[_label(index, row) for index, row in ranked],
        mode="markers",
    )
    wide = numeric and min(values) > 0 and max(values) / min(values) >= 10
    figure = _figure(board.metric, key, [trace])
    ticks = sorted(set(values)) if numeric and len(set(values)) <= 8 else None
    return figure.update_xaxes(type="log" if wide else "linear" if numeric else "category", tickvals=ticks)


def _freezing(rows: list[Row]) -> list[go.Figure]:
    traces, any_frozen = [], False
    for index, row in enumerate(rows):
        record = next((run.record for run in row.runs if "stages" in run.record), None)
        if record:
            stages = [*record["stages"], [record["total_steps"], *record["stages"][-1][1:]]]
            steps, trainable, frozen = zip(*stages, strict=True)
            any_frozen = any_frozen or any(frozen)
            traces.append(go.Scatter(x=steps, y=trainable, mode="lines", line_shape="hv", **_style(index, row)))
    return [_figure("trainable parameters", "step", traces).update_yaxes(rangemode="tozero")] if any_frozen else []


def _style(index: int, row: Row) -> dict[str, Any]:
    hover = {"hovertext": _label(index, row), "hoverinfo": "x+y+text"}
    return {"meta": index, "line_color": colour(index), "line_width": 1.5, **hover}


def _figure(title: str, across: str, traces: list[go.Scatter]) -> go.Figure:
    return go.Figure(traces).update_layout(
        template="none",
        title={"text": _safe(title), "font_size": 15, "x": 0.02},
        xaxis={"title": _safe(across), "automargin": True, "zeroline": False},
        yaxis={"automargin": True, "zeroline": False},
        showlegend=False,
        height=300,
        margin={"l": 50, "r": 15, "t": 40, "b": 45},
    )


def _label(index: int, row: Row) -> str:
    return "<br>".join([f"#{index + 1}", *(_safe(f"{key}={text(value)}") for key, value in row.config.items())])


def _safe(label: str) -> str:
    """Plotly reads tags in its labels."""
    return html.escape(label, quote=False)
