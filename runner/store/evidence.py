"""evidence.json: what the latest `runner eval` found in the samples of a run or a sweep, for its report."""

from typing import Any, TypedDict

EVIDENCE_FILE = "evidence.json"


class Interval(TypedDict):
    metric: str
    value: float
    low: float
    high: float
    groups: int | None  # that were resampled, in place of single samples


class ClassScores(TypedDict):
    name: str
    precision: float | None  # None: the class was never predicted
    recall: float | None
    count: int


class Shown(TypedDict):
    row: dict[str, Any]
    picture: str | None  # a data URI


class Summary(TypedDict):
    """Of one scored set."""

    split: str
    samples: int
    interval: Interval | None
    classes: list[ClassScores]
    confusion: list[list[int]] | None  # a row for each true class
    suspects: int | None  # None unless the samples were scored out of fold
    suspect: list[Shown]
    worst: list[Shown]  # of the others


class EvidenceRecord(TypedDict):
    scored: str  # which data and which weights, in words
    sets: list[Summary]


def interval_text(interval: Interval) -> str:
    by = f", from resampling its {interval['groups']:,} groups" if interval["groups"] else ""
    edges = f"{interval['low']:.4g} to {interval['high']:.4g}"
    return f"{interval['metric']} is {interval['value']:.4g}, with a 95% interval of {edges}{by}."


def class_table(summary: Summary) -> tuple[list[str], list[list[object]]]:
    rows: list[list[object]] = [
        [each["name"], *("-" if x is None else f"{x:.3f}" for x in (each["precision"], each["recall"])), each["count"]]
        for each in summary["classes"]
    ]
    return ["class", "precision", "recall", "count"], rows
