"""What runs logged, as curves, their mean, and which of them would spoil an axis."""

import math
import statistics
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np

from runner.report.leaderboard import Row
from runner.report.runs import StoredRun
from runner.report.spent import Meter, NotKnown, meter
from runner.store.losses import losses_as_array
from runner.store.run_dir import RunDir

Point = tuple[int, float]  # the steps done, as in the table, and a value
BROKEN = ("failed", "diverged", "killed", "unreadable")
FAR = 10  # times the usual height of a curve
_FEWEST_STEPS = 5  # that one peak stands for


@dataclass
class Curve:
    place: int  # of its row in the leaderboard
    run: StoredRun
    points: list[Point]
    wild: bool = False  # An outlier, which the axes ignore while another curve is shown.

    @property
    def peak(self) -> float:
        return max(abs(value) for _, value in self.points)

    def spans(self, step: int) -> bool:
        return self.points[0][0] <= step <= self.points[-1][0]


class Across:
    """The curves' x axis: the steps, or what they have cost."""

    def __init__(self, quantity: str = "step") -> None:
        self.quantity, self.title = quantity, quantity.replace("flops", "FLOPs")
        self.unknown: dict[str, str] = {}  # why, by the path of each run whose points are left out
        self._meters: dict[str, Meter] = {}

    def at(self, run: StoredRun, step: int) -> float | None:
        if self.quantity == "step":
            return step
        try:
            if run.path not in self._meters:
                self._meters[run.path] = cache(meter(run, self.quantity))
            return self._meters[run.path](step)
        except NotKnown as reason:
            self.unknown.setdefault(run.path, str(reason))
            return None

    def mean_at(self, runs: list[StoredRun], step: int) -> float:
        """Repeats take the same steps in different times."""
        return statistics.mean(x for run in runs if (x := self.at(run, step)) is not None)

    def known(self, run: StoredRun, points: list[Point]) -> list[Point]:
        """A run that cannot say what it had spent at one step cannot at any later one."""
        if not points or self.at(run, points[-1][0]) is not None:
            return points
        return points[: bisect_left(points, True, key=lambda point: self.at(run, point[0]) is None)]

    def notes(self) -> list[str]:
        paths = defaultdict(list)
        for path, reason in self.unknown.items():
            paths[reason].append(path)
        return [
            f"No {self.title} for {first}{f' and {len(others)} more' * bool(others)}: {reason}."
            for reason, (first, *others) in paths.items()
        ]


def read_curves(rows: list[Row], metric: str, across: Across) -> dict[str, list[Curve]]:
    """By name, with the best row's first."""
    curves: dict[str, list[Curve]] = defaultdict(list, {metric: [], "loss": []})
    for place, row in enumerate(rows):
        for run in row.runs:
            series: dict[str, list[Point]] = defaultdict(list)
            for logged in run.series():
                for name, value in logged.items():
                    wanted = name in (metric, "loss", "lr") or name.startswith("val/")
                    if wanted and isinstance(value, int | float) and math.isfinite(value):
                        series[name].append((logged["iter"] + 1, value))
            for name, points in series.items():
                if known := across.known(run, points):
                    curves[name].append(Curve(place, run, known))
    _mark_wild(curves)
    return {name: found for name, found in curves.items() if found}


def _mark_wild(curves: dict[str, list[Curve]]) -> None:
    """Mark the outliers. A run can blow up and still finish, so its status alone does not tell."""
    losses = [curve for curve in curves["loss"] if curve.run.status not in BROKEN]
    limit = FAR * losses[0].peak if losses else 0
    blown = {curve.run.path for curve in losses if curve.peak > limit}
    for name, found in curves.items():
        for curve in found:
            curve.wild = curve.run.status in BROKEN or curve.run.path in blown
        if name != "lr" and (heights := [curve.peak for curve in found if not curve.wild]):
            usual = max(heights[0], statistics.median_low(heights))
            for curve in found:
                curve.wild = curve.wild or curve.peak > FAR * usual > 0


def peaks(run: StoredRun, most: int) -> list[Point]:
    """The largest of the steps' own losses in each of up to `most` stretches, at its own step."""
    losses = losses_as_array(RunDir(run.path).losses)
    losses, stride = np.where(np.isfinite(losses), losses, -np.inf), max(-(-len(losses) // most), _FEWEST_STEPS)
    steps = (start + int(losses[start : start + stride].argmax()) for start in range(0, len(losses), stride))
    return [(step + 1, float(losses[step])) for step in steps if losses[step] > -np.inf]


def averaged(row: Row, curves: list[Curve]) -> list[Curve]:
    """Those that make the row's mean: the ranked runs, as in the table, or else all that are not broken."""
    left_out = {run.path for run in row.unranked if row.values or run.status in BROKEN}
    return [curve for curve in curves if curve.run.path not in left_out]


def spread(curves: list[Curve]) -> tuple[list[Point], list[Point], list[Point]]:
    """The mean, lowest and highest of the runs that span each step. Folds may validate at different steps."""
    steps = sorted({step for curve in curves for step, _ in curve.points})
    columns = (np.array(curve.points).T for curve in curves)
    table = np.array([np.interp(steps, own, values, left=np.nan, right=np.nan) for own, values in columns])
    mean, low, high = (
        list(zip(steps, pick(table, axis=0).tolist(), strict=True)) for pick in (np.nanmean, np.nanmin, np.nanmax)
    )
    return mean, low, high
