"""The report's Plotly figures. page.js shows, hides and scales their traces by what `meta` says."""

import math
from dataclasses import replace
from typing import Any

from plotly.colors import qualitative

from runner.report.axes import name_axis, number_axis, safe
from runner.report.curves import BROKEN, FAR, Curve, Point, averaged, peaks, read_curves, spread
from runner.report.leaderboard import Leaderboard, Row, text
from runner.report.panels.study import Study, are_numbers
from runner.report.runs import StoredRun
from runner.system.terminal import shown

MOST_ROWS = 24  # settings whose curves are drawn
_MOST_POINTS = 500
_MOST_PEAKS, _FEWEST_PEAKS = 200, 10  # of a run alone, and of each of many runs
_MOST_NAMED = 5  # runs in the hover of a mean
Trace = dict[str, Any]
Figure = dict[str, Any]


def figures(board: Leaderboard) -> dict[str, list[dict[str, Any]]]:
    """The figures of each section of the page."""
    curves = read_curves(board.rows[:MOST_ROWS], board.metric)
    wild = {curve.run.path for curve in curves.get(board.metric, ()) if curve.wild}
    keys = board.keys if sum(bool(row.values) for row in board.rows) > 1 else []
    space = Study(board).space
    sections = {
        "Curves": [_chart(board, name, found) for name, found in curves.items()],
        "Metric against each setting": [_against(board, key, wild, space.get(key, {}).get("log")) for key in keys],
    }
    return {name: found for name, found in sections.items() if found}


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


def row_name(place: int, row: Row) -> str:
    """Its rank, or its first directory where it has no rank."""
    return f"#{place + 1}" if row.values else row.runs[0].path


def repeat_name(run: StoredRun) -> str:
    """What tells a run from the others of its row."""
    known = {key: value for key, value in run.repeat.items() if value is not None}
    return ", ".join(f"{key.removeprefix('data.')} {text(value)}" for key, value in known.items())


def _chart(board: Leaderboard, name: str, curves: list[Curve]) -> Figure:
    bands, dots, lines = [], [], []
    for place in sorted({curve.place for curve in curves}, reverse=True):  # The last drawn is on top.
        row, own = board.rows[place], [curve for curve in curves if curve.place == place]
        heading = ([f"#{place + 1}"] if row.values and len(board.runs) > 1 else []) + _settings(row)
        members = averaged(row, own)
        in_mean = {curve.run.path for curve in members} if len(members) > 1 else set()
        for curve in own:
            part = "repeat" if curve.run.path in in_mean else "run"
            lines.append(_line(curve.points, [curve], part, [*heading, _about(curve.run)]))
            if name == "loss":
                dots += _peaks(curve, len(curves), [*heading, _about(curve.run)])
        if in_mean:
            mean, low, high = spread(members)
            named = [_about(curve.run) for curve in members[:_MOST_NAMED]] + ["…"] * (len(members) > _MOST_NAMED)
            lines.append(_line(mean, members, "mean", [*heading, f"mean of {len(members)} runs:", *named]))
            bands.append(_band(low, high, members))
    figure = _figure(name, {"title": {"text": "step"}, "nticks": 6}, bands + dots + lines)
    if len(values := {value for trace in dots + lines for value in trace["y"]}) == 1 and (value := values.pop()):
        figure["layout"]["yaxis"]["range"] = sorted([0, 2 * value])  # Plotly would add 1 on either side.
    return figure


def _trace(points: list[Point], curves: list[Curve], part: str) -> Trace:
    meta = {"row": curves[0].place, "part": part, "wild": any(curve.wild for curve in curves)}
    return {"x": [step for step, _ in points], "y": [value for _, value in points], "meta": meta}


def _line(points: list[Point], curves: list[Curve], part: str, hover: list[str]) -> Trace:
    place, status, points = curves[0].place, curves[0].run.status, thinned(points)
    end = "x" if status in BROKEN else "circle-open" if status == "pruned" else None
    dot = 5 if len(points) < 5 else 0
    trace = _trace(points, curves, part) | {"hovertext": "<br>".join(map(safe, hover)), "hoverinfo": "x+y+text"}
    width = 1 if part == "repeat" else 2.5 if place == 0 else 1.6
    trace["line"] = {"color": colour(place), "width": width, "dash": "dot" if status in BROKEN else "solid"}
    trace["mode"] = "lines+markers" if end or dot else "lines"
    trace["marker"] = {"size": dot}
    if end:
        before = len(points) - 1
        trace["marker"] = {"size": [dot] * before + [9], "symbol": ["circle"] * before + [end], "opacity": 1}
    return trace


def _peaks(curve: Curve, runs: int, hover: list[str]) -> list[Trace]:
    """Among other runs, the peaks that are far above the run's own curve set no axis."""
    limit = FAR * curve.peak if runs > 1 else math.inf
    groups: dict[bool, list[Point]] = {}
    for step, loss in peaks(curve.run, max(_MOST_PEAKS // runs, _FEWEST_PEAKS)):
        groups.setdefault(curve.wild or loss > limit, []).append((step, loss))
    look = {
        "mode": "markers",
        "marker": {"size": 5, "color": colour(curve.place), "opacity": 0.45},
        "hovertemplate": "step %{x:d}: its own loss is %{y:.6g}<br>%{hovertext}<extra></extra>",
        "hovertext": "<br>".join(map(safe, hover)),
    }
    return [_trace(points, [replace(curve, wild=wild)], "peaks") | look for wild, points in groups.items()]


def _band(low: list[Point], high: list[Point], curves: list[Curve]) -> Trace:
    look = {"fill": "toself", "fillcolor": colour(curves[0].place), "opacity": 0.18, "line": {"width": 0}}
    return _trace(thinned(low) + thinned(high)[::-1], curves, "band") | look | {"mode": "lines", "hoverinfo": "skip"}


def _against(board: Leaderboard, key: str, wild: set[str], is_log: bool | None) -> Figure:
    ranked = [(place, row) for place, row in enumerate(board.rows) if row.values][::-1]
    across = [row.config[key] for _, row in ranked]
    if are_numbers(across):
        axis = number_axis(across, is_log)
    else:
        names = list(dict.fromkeys(map(text, across[::-1])))
        axis, across = name_axis(names), [names.index(text(value)) for value in across]
    # The curves of later rows are not read, so those rows are judged by their means.
    limit = 10 * max(abs(row.mean or 0) for _, row in ranked[-MOST_ROWS // 2 :])
    groups: dict[bool, list[tuple[int, Row, float]]] = {}
    for (place, row), x in zip(ranked, across, strict=True):
        counted = {run.path for run in row.counted}
        far = bool(counted & wild) or (place >= MOST_ROWS and abs(row.mean or 0) > limit > 0)
        groups.setdefault(far, []).append((place, row, x))
    traces = [_points(points) | {"meta": {"wild": far}} for far, points in groups.items()]
    return _figure(board.metric, axis | {"title": {"text": safe(key)}}, traces)


def _points(points: list[tuple[int, Row, float]]) -> Trace:
    return {
        "x": [x for _, _, x in points],
        "y": [row.mean for _, row, _ in points],
        "error_y": {"array": [row.std or 0 for _, row, _ in points], "color": "#aaa", "thickness": 1},
        "marker": {"size": 9, "color": [colour(place) if place < MOST_ROWS else "#999" for place, _, _ in points]},
        "mode": "markers",
        "hovertext": ["<br>".join(map(safe, [f"#{place + 1}", *_settings(row)])) for place, row, _ in points],
        "hoverinfo": "y+text",
    }


def _figure(title: str, across: dict[str, Any], traces: list[Trace]) -> Figure:
    axis = {"automargin": True, "zeroline": False, "exponentformat": "e", "minexponent": 5, "ticklabelstandoff": 4}
    layout = {
        "title": {"text": safe(title), "font": {"size": 15}, "x": 0.02},
        "xaxis": axis | across,
        "yaxis": axis,
        "hoverlabel": {"align": "left"},
        "showlegend": False,
        "height": 300,
        "margin": {"l": 50, "r": 20, "t": 40, "b": 45},
    }
    return {"data": traces, "layout": layout}


def _settings(row: Row) -> list[str]:
    return [f"{key}={shown(value) if type(value) is float else text(value)}" for key, value in row.config.items()]


def _about(run: StoredRun) -> str:
    return ", ".join(filter(None, [run.path, repeat_name(run), run.status * (run.status != "finished")]))
