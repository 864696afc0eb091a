"""Floats with few digits, for a table."""

from collections.abc import Sequence
from typing import Any


def rounded(value: Any, digits: int) -> Any:
    """`value` with that many significant digits in each of its floats, and all that are before the point."""
    if isinstance(value, list):
        return [rounded(item, digits) for item in value]
    if isinstance(value, dict):
        return {key: rounded(item, digits) for key, item in value.items()}
    if not isinstance(value, float):
        return value
    return round(value, 0) if abs(value) >= 10**digits else float(f"{value:.{digits}g}")


def kept_apart(column: Sequence[Any], fewest: int = 4, most: int = 17) -> list[Any]:
    """Rounded to the fewest digits at which the values that differ still do."""
    count = _distinct(column)
    for digits in range(fewest, most + 1):
        short = [rounded(value, digits) for value in column]
        if _distinct(short) == count:
            break
    return short


def _distinct(column: Sequence[Any]) -> int:
    return len(set(map(_hashable, column)))


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
