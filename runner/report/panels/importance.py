"""Which keys mattered: a one-way analysis of variance on the settings' ranks, for each key."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from runner.report.panels import Panel
from runner.report.panels.drawing import BLUE, PALE, counted, hover, label, lanes
from runner.report.panels.study import Study, are_numbers
from runner.report.runs import identity

_TITLE = "Which keys mattered"
_FEWEST = 8  # settings
_MOST_KEYS = 16
_SHUFFLES = 999


def draw(study: Study) -> Iterator[Panel]:
    """A pruned sweep is judged at its first rung, so it cannot be pooled with another sweep."""
    if study.sweeps[1:] and any(run.status == "pruned" for run, _ in study.runs):
        for sweep in study.sweeps:
            yield from _shares(Study(study.board, sweep), f"{_TITLE} in {sweep.name}")
    else:
        yield from _shares(study, _TITLE)


def _shares(study: Study, title: str) -> Iterator[Panel]:
    if sum(" " not in key for key in study.keys) < 2:  # Columns such as "code hash" are no keys of the config.
        return
    scores, settings = study.scores, study.scores.settings
    if len(settings) < _FEWEST:
        yield Panel(title, f"Too little data: it takes {_FEWEST} settings with a score, and there are {len(settings)}.")
        return
    sign = -1 if scores.mode == "max" else 1
    ranks = _ranks([np.inf if score is None else sign * score for _, score in settings])
    if not ranks.std():
        yield Panel(title, f"All settings have the same {scores.name}, so no key explains anything.")
        return
    shuffled = np.random.default_rng(0).permuted(np.tile(ranks, (_SHUFFLES, 1)), axis=1)
    found, unknown = [], []
    for key in study.keys:
        groups = _groups([row.config.get(key) for row, _ in settings])
        if 1 < groups.max() + 1 <= len(settings) / 2:
            share = float(_explained(ranks, groups))
            chance = (1 + (_explained(shuffled, groups) >= share - 1e-9).sum()) / (1 + _SHUFFLES)
            found.append((max(share, 0), bool(chance <= 0.05), key))
        else:
            unknown.append(key)
    too_few = f"Too little data for {', '.join(unknown)}: it takes two values, with two settings for each."
    if not found:
        yield Panel(title, too_few)
        return
    notes = [
        f"How much of the order of {len(settings)} settings by {scores.name} each key explains alone, beyond chance.",
        "A pale bar may be luck. Keys that act only together are missed, and keys that vary together all get credit.",
    ]
    if any(score is None for _, score in settings):
        notes.append("Settings that diverged count as last.")
    if missing := len(study.rows) - len(settings):
        notes.append(f"Skipped for lack of a score: {counted(missing, 'setting')}.")
    if unknown:
        notes.append(too_few)
    if len(found) > _MOST_KEYS:
        notes.append(f"These are the first {_MOST_KEYS} of {len(found)} keys.")
    found = sorted(found, key=lambda each: -each[0])[:_MOST_KEYS]
    bars = [
        {"type": "bar", "orientation": "h", "x": [share], "y": [lane], "width": 0.3}
        | {"marker": {"color": BLUE if is_clear else PALE}}
        | hover([key, f"{share:.0%}" + ("" if is_clear else ", which may be luck")])
        for lane, (share, is_clear, key) in enumerate(found)
    ]
    labels = [label(f"{key}: {share:.0%}", lane) for lane, (share, _, key) in enumerate(found)]
    across = {"title": {"text": "share explained"}, "range": [0, 1.04], "tickformat": ".0%"}
    figure = lanes(bars, len(found), across, labels)
    figure["layout"]["barmode"] = "overlay"
    yield Panel(title, " ".join(notes), figure)


def _ranks(values: list[float]) -> np.ndarray:
    """From 0. Equal values share the mean of their ranks."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right") - 1) / 2


def _groups(values: list[Any]) -> np.ndarray:
    """A group for each value. Numbers that seldom recur, as in a search, are cut into two to five bands."""
    groups = np.unique([identity({"": value}) for value in values], return_inverse=True)[1]
    numbers = [index for index, value in enumerate(values) if are_numbers([value])]
    if len({values[index] for index in numbers}) > len(numbers) / 2 and len(numbers) >= _FEWEST:
        bands = min(5, len(numbers) // 4)
        groups[numbers] = len(values) + _ranks([values[index] for index in numbers]) * bands // len(numbers)
    return np.unique(groups, return_inverse=True)[1]


def _explained(ranks: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Adjusted R squared, along the last axis: 0 on average for a key without effect, however many values it has."""
    members = np.eye(groups.max() + 1)[groups]
    count, kinds = members.shape
    centred = ranks - ranks.mean(-1, keepdims=True)
    between = ((centred @ members) ** 2 / members.sum(0)).sum(-1)
    return 1 - (1 - between / (centred**2).sum(-1)) * (count - 1) / (count - kinds)
