"""What runs logged, as curves, their mean, and which of them would spoil an axis."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from runner.report.leaderboard import Row
from runner.report.runs import StoredRun
from runner.store.losses import losses_as_array
from runner.store.run_dir import RunDir

Point = tuple[int, float]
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


def read_curves(rows: list[Row], metric: str) -> dict[str, list[Curve]]:
    """By name, with the best row's first."""
    curves: dict[str, list[Curve]] = defaultdict(list, {metric: [], "loss": []})
    for place, row in enumerate(rows):
        for run in row.runs:
            series: dict[str, list[Point]] = defaultdict(list)
            for logged in run.series():
                for name, value in logged.items():
                    wanted = name in (metric, "loss", "lr") or name.startswith("val/")
                    if wanted and isinstance(value, int | float) and math.isfinite(value):
                        series[name].append((logged["iter"], value))
            for name, points in series.items():
                curves[name].append(Curve(place, run, points))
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
    return [(step, float(losses[step])) for step in steps if losses[step] > -np.inf]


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
