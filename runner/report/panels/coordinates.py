"""Parallel coordinates for a search, in plain lines: Plotly's `parcoords` needs WebGL."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from runner.report.leaderboard import text
from runner.report.panels import Panel
from runner.report.panels.drawing import BLUE, GREY, ORANGE, PALE, RED, Json, counted, hover, label, lanes, line, safe
from runner.report.panels.study import Study, are_numbers
from runner.report.rows import LACKING

_MOST_LINES = 200
_MOST_TICKS = 5
_BACKING = "rgba(255,255,255,0.8)"


@dataclass
class Axis:
    title: str
    places: list[float | None]  # of each setting, from 0 to 1
    ticks: dict[float, str]


def draw(study: Study) -> Iterator[Panel]:
    searches = [sweep for sweep in study.sweeps if "search" in sweep.record]
    for sweep in searches:
        title = "The search's trials" + f" in {sweep.name}" * bool(study.sweeps[1:])
        yield from _trials(Study(study.board, sweep), title)


def _trials(study: Study, title: str) -> Iterator[Panel]:
    if not study.keys:
        return
    scores = study.scores
    scored = sum(score is not None for _, score in scores.settings)
    if scored < 2:
        return
    axes = []
    for key in study.keys:
        own = [LACKING if row.lacks(key) else row.config[key] for row, _ in scores.settings]
        axes.append(_axis(key, own, study.space.get(key, {})))
    values = [score for _, score in scores.settings if score is not None]
    axes.append(_scale(scores.name, values, is_log=min(values) > 0 and max(values) > 100 * min(values)))
    axes[-1].places += [None] * (len(scores.settings) - scored)

    count = len(scores.settings)
    drawn = min(count, _MOST_LINES)
    data = [line([0, 1], [lane, lane], GREY, 1) for lane in range(len(axes))]
    for place in reversed([round(index * (count - 1) / (drawn - 1)) for index in range(drawn)]):  # The best on top.
        row, score = scores.settings[place]
        colour, width = (ORANGE, 3) if place == 0 else (BLUE, 1.5) if place < scored / 4 else (PALE, 1)
        result = "diverged" if score is None else f"{scores.name}: {score:.4g}"
        style = (RED, 1, "dot") if score is None else (colour, width, "solid")
        trace = line([axis.places[place] for axis in axes], range(len(axes)), *style)
        words = hover([study.name(row.runs[0].path), result, *study.setting(row)])
        data.append(trace | words | {"mode": "lines+markers", "marker": {"size": 5}})
    labels = [each for lane, axis in enumerate(axes) for each in _labels(axis, lane)]
    note = f"A line for each trial, down through its values to its {scores.name}. "
    note += "The best by that is orange, and the best quarter blue."
    if scored < count:
        note += " Those that diverged are red."
    if drawn < count:
        note += f" {drawn} of {count:,} are drawn, evenly from best to worst."
    if missing := len(study.rows) - count:
        note += f" Not drawn for lack of a score: {counted(missing, 'trial')}."
    figure = lanes(data, len(axes), {"visible": False, "range": [-0.02, 1.02]}, labels, pixels=80)
    figure["layout"]["yaxis"]["range"] = [len(axes) - 0.65, -0.35]
    yield Panel(title, note, figure)


def _axis(key: str, values: list[Any], dimension: Json) -> Axis:
    if are_numbers(values) and ("low" in dimension or len(set(values)) > _MOST_TICKS):
        return _scale(key, values, bool(dimension.get("log")) and min(values) > 0)
    names = list(dict.fromkeys(map(text, sorted(values, key=None if are_numbers(values) else text))))
    places = {name: index / (len(names) - 1) if names[1:] else 0.5 for index, name in enumerate(names)}
    ticks = {places[name]: name for name in names[:: math.ceil(len(names) / _MOST_TICKS)]}
    return Axis(key, [places[text(value)] for value in values], ticks)


def _scale(title: str, values: list[float], is_log: bool) -> Axis:
    warp = math.log if is_log else float
    low, high = min(values), max(values)

    def place(value: float) -> float:
        return (warp(value) - warp(low)) / (warp(high) - warp(low)) if high > low else 0.5

    middle = math.sqrt(low * high) if is_log else (low + high) / 2
    ticks = [low, high, round(middle) if all(type(value) is int for value in values) else middle]
    digits = next((n for n in range(3, 10) if len({f"{tick:.{n}g}" for tick in ticks}) == len(set(ticks))), 10)
    names = {place(tick): str(tick) if type(tick) is int else f"{tick:.{digits}g}" for tick in ticks}
    return Axis(title + " (log)" * is_log, list(map(place, values)), names)


def _labels(axis: Axis, lane: int) -> Iterator[Json]:
    yield label(axis.title, lane, bold=True, bgcolor=_BACKING)
    for x, name in axis.ticks.items():
        place = {"xref": "x", "x": x, "xanchor": {0.0: "left", 1.0: "right"}.get(x, "center"), "yanchor": "top"}
        shown = safe(name, 44 // len(axis.ticks))
        yield label("", lane, text=shown, yshift=-3, font={"size": 11}, bgcolor=_BACKING) | place
