"""Ways to go from one rate to another as `progress` goes from 0 to 1."""

import math
from collections.abc import Callable

Curve = Callable[[float, float, float], float]


def constant(start: float, end: float, progress: float) -> float:
    return start


def linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def exponential(start: float, end: float, progress: float) -> float:
    return start * (end / start) ** progress


CURVES: dict[str, Curve] = {curve.__name__: curve for curve in (constant, linear, cosine, exponential)}
