"""How far a step's recorded loss stands above those before it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runner.config.batches import BATCH_SIZES, DATA_SIZES, Ramp
from runner.store.record import RunRecord

FEWEST = 5  # earlier steps, without which nothing stands out
UNUSUAL = 3  # standard deviations
_WINDOW, _LATEST = 50, 9  # the steps that the scatter is taken over, and those that the level is
_LEAST_DEVIATION = 1e-3  # of the level
_BLOCK = 10_000  # steps at a time


class Usual(NamedTuple):
    """The losses of the steps before some step."""

    level: float
    deviation: float

    def allows(self, loss: float) -> bool:
        return loss <= self.level + UNUSUAL * self.deviation


def usual_before(losses: Mapping[int, float], step: int) -> Usual | None:
    earlier = [loss for each in range(step - _WINDOW, step) if math.isfinite(loss := losses.get(each, math.nan))]
    if len(earlier) < FEWEST:
        return None
    level, deviation = _usual(np.array([earlier]))
    return Usual(float(level[0]), float(deviation[0]))


def _usual(windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row. The scatter is taken from one step to the next, so that a falling loss does not count as noise."""
    level = np.nanmedian(windows[:, -_LATEST:], axis=1)
    deviation = np.sqrt(np.nanmean(np.diff(windows, axis=1) ** 2, axis=1) / 2)
    return level, np.maximum(deviation, np.maximum(_LEAST_DEVIATION * np.abs(level), 1e-12))


def worst_step(losses: Mapping[int, float], record: RunRecord) -> int | None:
    """The first whose loss is not finite, or else the one that is most standard deviations above the usual."""
    if broken := [step for step, loss in losses.items() if not math.isfinite(loss)]:
        return broken[0]
    if len(losses) <= FEWEST:
        return None
    steps, values = np.array(list(losses)), np.array(list(losses.values()))
    windows = sliding_window_view(np.concatenate([np.full(_WINDOW, np.nan), values[:-1]]), _WINDOW)
    scores = []
    for first in range(FEWEST, len(values), _BLOCK):
        level, deviation = _usual(windows[first : first + _BLOCK])
        scores.append((values[first : first + _BLOCK] - level) / deviation)
    return int(steps[FEWEST + np.argmax(np.concatenate(scores) / _scatter(steps[FEWEST:], record))])


def _scatter(steps: np.ndarray, record: RunRecord) -> np.ndarray:
    """A batch that is smaller than those before it scatters more, by the root of how much smaller it is."""
    facts, loader = record.get("facts", {}), record["config"]["loader"]
    if len(sizes := dict(facts.get(BATCH_SIZES, ()))) > 1:
        ramp = Ramp(sizes, facts[DATA_SIZES][-1]["samples"], loader["drop_last"])
        usual = np.array([max(ramp.size(step), ramp.size(max(step - _WINDOW, 0))) for step in steps.tolist()])
        return np.sqrt(usual / [ramp.locate(step)[2] for step in steps.tolist()])
    size, period = sizes.get(0, loader["batch_size"]), record["steps_per_epoch"]
    last = (facts.get("train_samples") or 0) - (period - 1) * size
    return np.where(steps % period == period - 1, math.sqrt(size / last) if 0 < last < size else 1, 1)
