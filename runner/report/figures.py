"""The report's Plotly figures. page.js shows, hides and scales their traces by what `meta` says."""

import math
import statistics
from dataclasses import replace
from typing import Any

from plotly.colors import qualitative

from runner.report.axes import name_axis, number_axis, safe
from runner.report.curves import BROKEN, FAR, Across, Curve, Point, averaged, peaks, read_curves, spread
from runner.report.leaderboard import Leaderboard, Row, text
from runner.report.panels.study import Study, are_numbers
from runner.report.runs import StoredRun
from runner.system.terminal import shown

MOST_ROWS = 24  # settings whose curves are drawn
_MOST_POINTS = 500
_MOST_PEAKS, _FEWEST_PEAKS = 200, 10  # of a run alone, and of each of many runs
_MOST_NAMED = 5  # runs in the hover of a mean
_MOST_KEYS = 6  # in a hover label. Plotly draws none that is higher than its chart.
Trace = dict[str, Any]
Figure = dict[str, Any]
Placed = tuple[int, Row, float]  # a row, with its place in the leaderboard and on an axis


def figures(board: Leaderboard, across: Across | None = None) -> dict[str, list[dict[str, Any]]]:
    """The figures of each section of the page."""
    across = across or Across()
    curves = read_curves(board.rows[:MOST_ROWS], board.metric, across)
    wild = {curve.run.path for curve in curves.get(board.metric, ()) if curve.wild}
    ranked = [(place, row) for place, row in enumerate(board.rows) if row.values][::-1]
    against, space = [], Study(board).space
    if len(ranked) > 1:
        if across.quantity != "step" and not board.best:
            costs = [(place, row, cost) for place, row in ranked if (cost := _cost(row, across)) is not None]
            against.append(_against(board.metric, across.title, costs, wild, _spent_axis([x for _, _, x in costs])))
        for key in board.keys:
            values = [(place, row, row.config[key]) for place, row in ranked if not row.lacks(key)]
            against.append(_against_key(board.metric, key, values, wild, space.get(key, {}).get("log")))
    ends = [across.mean_at([curve.run], curve.points[-1][0]) for curve in curves.get("loss", ()) if not curve.wild]
    axis = {"title": {"text": across.title}, "nticks": 6} | ({} if across.quantity == "step" else _spent_axis(ends))
    sections = {
        "Curves": [_chart(board, name, found, across, axis) for name, found in curves.items()],
        "Metric against each setting": [figure for figure in against if figure["data"]],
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


def _cost(row: Row, across: Across) -> float | None:
    costs = [across.at(run, run.record.get("step", 0)) for run in row.counted]
    return None if None in costs else statistics.fmean(cost or 0 for cost in costs)


def _spent_axis(totals: list[float]) -> dict[str, Any]:
    """Logarithmic for a ladder, whose small runs would otherwise vanish at the left edge."""
    is_wide = totals and max(totals) > 10 * min(totals) > 0
    return {"type": "log", "dtick": math.ceil(math.log10(max(totals) / min(totals)) / 4)} if is_wide else {"nticks": 5}


def _chart(board: Leaderboard, name: str, curves: list[Curve], across: Across, axis: dict[str, Any]) -> Figure:
    bands, dots, lines = [], [], []
    for place in sorted({curve.place for curve in curves}, reverse=True):  # The last drawn is on top.
        row, own = board.rows[place], [curve for curve in curves if curve.place == place]
        heading = ([f"#{place + 1}"] if row.values and len(board.runs) > 1 else []) + _settings(row)
        members = averaged(row, own)
        in_mean = {curve.run.path for curve in members} if len(members) > 1 else set()
        for curve in own:
            part = "repeat" if curve.run.path in in_mean else "run"
            lines.append(_line(curve.points, [curve], part, [*heading, _about(curve.run)], across))
            if name == "loss":
                dots += _peaks(curve, len(curves), [*heading, _about(curve.run)], across)
        if in_mean:
            mean, low, high = spread(members)
            named = [_about(curve.run) for curve in members[:_MOST_NAMED]] + ["…"] * (len(members) > _MOST_NAMED)
            lines.append(_line(mean, members, "mean", [*heading, *named], across))
            bands.append(_band(low, high, members, across))
    figure = _figure(name, axis, bands + dots + lines)
    if len(values := {value for trace in dots + lines for value in trace["y"]}) == 1 and (value := values.pop()):
        figure["layout"]["yaxis"]["range"] = sorted([0, 2 * value])  # Plotly would add 1 on either side.
    return figure


def _trace(points: list[Point], curves: list[Curve], part: str, across: Across) -> Trace:
    meta = {"row": curves[0].place, "part": part, "wild": any(curve.wild for curve in curves)}
    xs: list[float] = [step for step, _ in points]
    if across.quantity != "step":
        xs = [across.mean_at([c.run for c in curves if c.spans(step) or not curves[1:]], step) for step, _ in points]
    return {"x": xs, "y": [value for _, value in points], "meta": meta}


def _hover(points: list[Point], across: Across, value: str, lines: list[str]) -> Trace:
    """Users' text stays out of the template, where Plotly would fill in its %{x}."""
    is_step = across.quantity == "step"
    where = "step %{x:d}" if is_step else f"%{{x:,.4~g}} {across.title}, step %{{text}}"
    hover: Trace = {"hovertemplate": f"{where}: {value}<br>%{{data.hovertext}}<extra></extra>"}
    return hover | {"hovertext": "<br>".join(map(safe, lines))} | ({} if is_step else {"text": [s for s, _ in points]})


def _line(points: list[Point], curves: list[Curve], part: str, hover: list[str], across: Across) -> Trace:
    place, status, points = curves[0].place, curves[0].run.status, thinned(points)
    end = "x" if status in BROKEN else "circle-open" if status == "pruned" else None
    dot = 5 if len(points) < 5 else 0
    value = "%{y:.6~g}" + ", the mean of %{customdata} runs" * (part == "mean")
    trace = _trace(points, curves, part, across) | _hover(points, across, value, hover)
    if part == "mean":
        counts = (sum(curve.spans(step) for curve in curves) for step, _ in points)
        trace["customdata"] = [count if count == len(curves) else f"{count} of {len(curves)}" for count in counts]
    width = 1 if part == "repeat" else 2.5 if place == 0 else 1.6
    trace["line"] = {"color": colour(place), "width": width, "dash": "dot" if status in BROKEN else "solid"}
    trace["mode"] = "lines+markers" if end or dot else "lines"
    trace["marker"] = {"size": dot}
    if end:
        before = len(points) - 1
        trace["marker"] = {"size": [dot] * before + [9], "symbol": ["circle"] * before + [end], "opacity": 1}
    return trace


def _peaks(curve: Curve, runs: int, hover: list[str], across: Across) -> list[Trace]:
    """Among other runs, the peaks that are far above the run's own curve set no axis."""
    limit = FAR * curve.peak if runs > 1 else math.inf
    groups: dict[bool, list[Point]] = {}
    for step, loss in across.known(curve.run, peaks(curve.run, max(_MOST_PEAKS // runs, _FEWEST_PEAKS))):
        groups.setdefault(curve.wild or loss > limit, []).append((step, loss))
    look = {"mode": "markers", "marker": {"size": 5, "color": colour(curve.place), "opacity": 0.45}}
    value = "its own loss is %{y:.6g}<br>runner replay RUN --step %{customdata}"  # That counts from 0.
    return [
        _trace(points, [replace(curve, wild=wild)], "peaks", across)
        | _hover(points, across, value, hover)
        | look
        | {"customdata": [step - 1 for step, _ in points]}
        for wild, points in groups.items()
    ]


def _band(low: list[Point], high: list[Point], curves: list[Curve], across: Across) -> Trace:
    look = {"fill": "toself", "fillcolor": colour(curves[0].place), "opacity": 0.18, "line": {"width": 0}}
    outline = thinned(low) + thinned(high)[::-1]
    return _trace(outline, curves, "band", across) | look | {"mode": "lines", "hoverinfo": "skip"}


def _against_key(
    metric: str, key: str, rows: list[tuple[int, Row, Any]], wild: set[str], is_log: bool | None
) -> Figure:
    if not (values := [value for _, _, value in rows]) or are_numbers(values):
        return _against(metric, key, rows, wild, number_axis(values, is_log) if values else {})
    names = list(dict.fromkeys(map(text, values[::-1])))
    places = [(place, row, float(names.index(text(value)))) for place, row, value in rows]
    return _against(metric, key, places, wild, name_axis(names))


def _against(metric: str, title: str, rows: list[Placed], wild: set[str], axis: dict[str, Any]) -> Figure:
    """`rows` has the best last."""
    # The curves of later rows are not read, so those rows are judged by their means.
    limit = 10 * max((abs(row.mean or 0) for _, row, _ in rows[-MOST_ROWS // 2 :]), default=0)
    groups: dict[bool, list[Placed]] = {}
    for place, row, x in rows:
        counted = {run.path for run in row.counted}
        far = bool(counted & wild) or (place >= MOST_ROWS and abs(row.mean or 0) > limit > 0)
        groups.setdefault(far, []).append((place, row, x))
    traces = [_points(points) | {"meta": {"wild": far}} for far, points in groups.items()]
    return _figure(metric, axis | {"title": {"text": safe(title)}}, traces)


def _points(points: list[Placed]) -> Trace:
    return {
        "x": [x for _, _, x in points],
        "y": [row.mean for _, row, _ in points],
        "error_y": {"array": [row.std or 0 for _, row, _ in points], "color": "#aaa", "thickness": 1},
        "marker": {"size": 9, "color": [colour(place) if place < MOST_ROWS else "#999" for place, _, _ in points]},
        "mode": "markers",
        "hovertext": ["<br>".join(map(safe, [_point_name(place, row), *_settings(row)])) for place, row, _ in points],
        "hoverinfo": "y+text",
    }


def _point_name(place: int, row: Row) -> str:
    return f"#{place + 1}" + f", mean ± standard deviation of {len(row.values)} runs" * (len(row.values) > 1)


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
    own = {key: value for key, value in row.config.items() if not row.lacks(key)}
    lines = [f"{key}={shown(value) if type(value) is float else text(value)}" for key, value in own.items()]
    return lines[:_MOST_KEYS] + [f"and {len(lines) - _MOST_KEYS} more keys"] * (len(lines) > _MOST_KEYS)


def _about(run: StoredRun) -> str:
    return ", ".join(filter(None, [run.path, repeat_name(run), run.status * (run.status != "finished"), *run.tags]))
