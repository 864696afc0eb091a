"""The axis for the values of a swept key, with ticks that stay apart on a phone."""

import html
import math
from itertools import pairwise
from typing import Any

_LETTERS = 36  # that fit side by side under the narrowest chart
_LONGEST = 18


def number_axis(values: list[float], is_log: bool | None = None) -> dict[str, Any]:
    """`is_log` is how a search drew them. Otherwise it is logarithmic where that spaces the values more evenly."""
    distinct = sorted(set(values))
    places, axis = _places(distinct), dict[str, Any](type="linear", nticks=5)
    if is_log is not False and distinct[0] > 0 and (decades := math.log10(distinct[-1] / distinct[0])) > 1:
        logarithmic = _places([math.log(value) for value in distinct])
        if is_log or _unevenness(logarithmic) < _unevenness(places):
            places, axis = logarithmic, {"type": "log", "dtick": math.ceil(decades / 4)}
            if decades < 2:
                powers = range(math.floor(math.log10(distinct[0])), math.ceil(math.log10(distinct[-1])) + 1)
                axis |= _ticks([digit * 10.0**power for power in powers for digit in (1, 3)])
    own = _ticks(distinct)
    pairs = pairwise(zip(places, own["ticktext"], strict=True))
    fits = all((b - a) * _LETTERS >= (len(left) + len(right)) / 2 + 1 for (a, left), (b, right) in pairs)
    return axis | own if fits else axis


def name_axis(names: list[str]) -> dict[str, Any]:
    """For points at 0, 1, 2 and so on. The whole of a long name is on hover."""
    half = _LONGEST // 2
    short = [name if len(name) <= _LONGEST else f"{name[: half - 1]}…{name[-half:]}" for name in names]
    ticks = list(range(0, len(names), math.ceil(len(names) / 14)))
    upright = max(map(len, short)) * len(names) > _LETTERS
    return {
        "tickvals": ticks,
        "ticktext": [safe(short[tick]) for tick in ticks],
        "tickangle": 90 if upright and len(names) > 5 else 40 if upright else 0,
        "range": [-0.5, len(names) - 0.5],
    }


def safe(label: str) -> str:
    """Plotly reads tags in its labels."""
    return html.escape(label, quote=False)


def _ticks(values: list[float]) -> dict[str, Any]:
    return {"tickvals": values, "ticktext": [f"{value:g}" for value in values]}


def _places(values: list[float]) -> list[float]:
    return [(value - values[0]) / (values[-1] - values[0] or 1) for value in values]


def _unevenness(places: list[float]) -> float:
    return sum(abs(place - index / (len(places) - 1)) for index, place in enumerate(places))
