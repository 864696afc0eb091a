"""Whether a difference between two settings is more than the noise of their repeats."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

LEVEL = 0.05
_POINTS = 1000
_NODES = (0.5 - 0.5 / math.sqrt(3), 0.5 + 0.5 / math.sqrt(3))  # of Gauss's rule on each of that many intervals


@dataclass(frozen=True)
class Lead:
    size: float
    test: str
    p: float  # two-sided

    @property
    def within_noise(self) -> bool:
        return self.p >= LEVEL


def lead(first: Mapping[str, float], second: Mapping[str, float]) -> Lead | None:
    """Of two settings' values by repeat. None unless each has two."""
    if min(len(first), len(second)) < 2:
        return None
    size = abs(statistics.fmean(first.values()) - statistics.fmean(second.values()))
    if first.keys() == second.keys():  # A hard fold is hard for both.
        test, samples = "paired t-test", [[first[repeat] - second[repeat] for repeat in first]]
    else:
        test, samples = "Welch's t-test", [list(first.values()), list(second.values())]
    parts = [(statistics.variance(sample) / len(sample), len(sample) - 1) for sample in samples]
    if not (variance := sum(part for part, _ in parts)):
        return Lead(size, test, float(size == 0))
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    return Lead(size, test, _beyond(size / math.sqrt(variance), freedom))


def margin(values: Sequence[float]) -> float | None:
    """Half the width of the 95% confidence interval of their mean. None unless there are two."""
    if len(values) < 2:
        return None
    return _critical(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))


@cache
def _critical(freedom: int) -> float:
    """The t beyond which `LEVEL` lies, by bisection. It is largest, 12.7, for one degree of freedom."""
    low, high = 1.0, 13.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (middle, high) if _beyond(middle, freedom) > LEVEL else (low, middle)
    return low


def _beyond(t: float, freedom: float) -> float:
    """Both tails of Student's distribution, whose density in atan(t / sqrt(freedom)) is a power of the cosine."""
    width = math.atan2(math.sqrt(freedom), t) / _POINTS
    area = width / 2 * sum(math.sin((p + node) * width) ** (freedom - 1) for p in range(_POINTS) for node in _NODES)
    return min(1.0, 2 * area * math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi))
