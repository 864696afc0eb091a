"""Plotly figures as plain data. Labels stand above what they name, so that a phone has its whole width to draw in."""

from collections.abc import Iterable, Sequence
from typing import Any

from runner.report import axes

Json = dict[str, Any]
BLUE, ORANGE, RED, GREY, PALE = "#1f77b4", "#e8850c", "#d62728", "#8a8f98", "#c9ccd1"
_WIDEST = 48  # characters that fit on a phone
_ENDS = {"finished": ("circle", BLUE), "pruned": ("x", GREY)}
_ENDS |= dict.fromkeys(("failed", "diverged", "killed"), ("x", RED))


def safe(label: str, widest: int = _WIDEST) -> str:
    """Shortened in its middle, and escaped."""
    if len(label) > widest:
        label = f"{label[: widest // 2]}…{label[1 - widest // 2 :]}"
    return axes.safe(label)


def hover(lines: Iterable[str]) -> Json:
    return {"hovertext": "<br>".join(map(safe, lines)), "hoverinfo": "text"}


def line(x: Sequence[Any], y: Sequence[Any], colour: str, width: float = 2, dash: str = "solid", **more: Any) -> Json:
    style = {"color": colour, "width": width, "dash": dash}
    return {"type": "scatter", "mode": "lines", "x": list(x), "y": list(y), "line": style, "hoverinfo": "skip", **more}


def end_mark(x: float, y: float, status: str, lines: Iterable[str]) -> Json:
    symbol, colour = _ENDS.get(status, ("circle-open", GREY))
    marker = {"symbol": symbol, "color": colour, "size": 9}
    return {"type": "scatter", "mode": "markers", "x": [x], "y": [y], "marker": marker, **hover(lines)}


def label(words: str, y: float, bold: bool = False, **more: Any) -> Json:
    """At the left edge, just above `y`."""
    place = {"xref": "paper", "x": 0, "xanchor": "left", "y": y, "yanchor": "bottom", "yshift": 4}
    shown = f"<b>{safe(words, _WIDEST - 4)}</b>" if bold else safe(words)
    return {"text": shown, "showarrow": False, "font": {"size": 12}, **place, **more}


def figure(data: list[Json], height: int, x: Json, y: Json, labels: Sequence[Json] = ()) -> Json:
    axis = {"fixedrange": True, "automargin": True, "zeroline": False}  # Fixed, so that a finger scrolls the page.
    layout = {"height": height, "margin": {"l": 10, "r": 10, "t": 10, "b": 10}, "showlegend": False}
    still = {"dragmode": False, "hovermode": "closest"}
    return {"data": data, "layout": layout | still | {"xaxis": axis | x, "yaxis": axis | y, "annotations": [*labels]}}


def lanes(data: list[Json], count: float, x: Json, labels: Sequence[Json], pixels: int = 36) -> Json:
    """A figure whose `count` lanes are at y = 0, 1, ... from the top."""
    height = round(pixels * count) + (20 if x.get("visible") is False else 70)
    return figure(data, height, x, {"visible": False, "range": [count - 0.55, -0.7]}, labels)


def step_axis(end: int) -> Json:
    whole = {"dtick": 1} if end < 6 else {}
    return {"title": {"text": "step"}, "range": [-0.015 * max(end, 1), 1.025 * max(end, 1)], **whole}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
