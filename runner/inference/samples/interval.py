"""A 95% interval for a metric, from sums over a fixed number of buckets of samples."""

import math
import statistics
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from runner.system.seeding import mix
from runner.tasks.multilabel import f1_scores
from runner.tasks.sample_scores import ERRORS, TALLIES
from runner.tasks.segmentation import overlap_scores

Sums = dict[str, np.ndarray]
_BUCKETS, _RESAMPLES = 1000, 2000
_Z = statistics.NormalDist().inv_cdf(0.975)
_PARTS, _T = 10, 2.262  # Student's quantile for the mean of that many


class Buckets:
    """A sample, or its whole group, falls into one by a hash. So resampling buckets stands for resampling those."""

    def __init__(self) -> None:
        self.sums: Sums = {}
        self.states: list[list[object]] = [[] for _ in range(_PARTS)]
        self._is_used = np.zeros(_BUCKETS, bool)

    def add(self, units: np.ndarray, terms: Sums, states: np.ndarray | None = None) -> None:
        """`units` number each sample or its group, and `terms` have an entry for each sample."""
        buckets = (mix(0, units.astype(np.uint64)) % _BUCKETS).astype(np.intp)
        self._is_used[buckets] = True
        for name, values in terms.items():
            np.add.at(
                self.sums.setdefault(name, np.zeros((_BUCKETS, *values.shape[1:]))), buckets, values.astype(float)
            )
        for bucket, state in zip(buckets, states, strict=True) if states is not None else ():
            self.states[bucket % _PARTS].append(state)

    def metrics(self) -> dict[str, float]:
        return _metrics({name: sums.sum(0) for name, sums in self.sums.items()}) if self.sums else {}

    def interval(self, name: str, groups: int | None) -> tuple[float, float] | None:
        """The bootstrap's percentiles. For an accuracy it is Wilson's interval, which also holds near 0 and 1."""
        used, value = int(self._is_used.sum()), self.metrics()[name]
        if used < 2 or not math.isfinite(value):
            return None
        count = self.sums["count"].sum()
        is_share = name == "accuracy" and 0 <= value <= 1 and TALLIES not in self.sums
        if is_share and groups is None and count == self.sums["_samples"].sum():
            return _wilson(value, count)
        times = np.random.default_rng(0).multinomial(used, np.full(used, 1 / used), _RESAMPLES).astype(float)
        drawn = {key: np.tensordot(times, sums[self._is_used], 1) for key, sums in self.sums.items()}
        values = [_metrics({key: sums[at] for key, sums in drawn.items()})[name] for at in range(_RESAMPLES)]
        if is_share:  # The number of independent samples that would scatter as much.
            variance = np.nanvar(values)
            return _wilson(value, min(value * (1 - value) / variance, count) if variance > 1e-20 else groups or used)
        low, high = np.nanquantile(values, [0.025, 0.975])
        return float(low), float(high)

    def spread(self, name: str, compute: Callable[[list[object]], Mapping[str, float]]) -> float | None:
        """Half an interval's width, for a metric that is no function of sums: from its scatter over ten parts."""
        with suppress(KeyError):
            if all(self.states) and np.isfinite(values := [compute([part])[name] for part in self.states]).all():
                return _T * statistics.stdev(values) / math.sqrt(_PARTS)
        return None


@np.errstate(all="ignore")
def _metrics(sums: Sums) -> dict[str, float]:
    """All that the sums can give. Only those that an evaluator has reported, with the same value, are used."""
    count = sums["count"]
    found: dict[str, float | np.ndarray] = {name: total / count for name, total in sums.items() if not total.ndim}
    if "loss" in found:
        found["perplexity"] = np.exp(found["loss"])
    if ERRORS in sums:
        squared, absolute = sums[ERRORS] / count
        found |= {"rmse": np.sqrt(squared).mean(), "mae": absolute.mean()}
    tallied: dict[str, float] = (
        {**f1_scores(*sums[TALLIES]), **overlap_scores(*sums[TALLIES])} if TALLIES in sums else {}
    )
    return {name: float(value) for name, value in [*tallied.items(), *found.items()]}


def _wilson(share: float, size: float) -> tuple[float, float]:
    middle = share + _Z**2 / (2 * size)
    half = _Z * math.sqrt(share * (1 - share) / size + _Z**2 / (4 * size**2))
    low, high = (float(edge / (1 + _Z**2 / size)) for edge in (middle - half, middle + half))
    return max(low, 0.0), min(high, 1.0)
