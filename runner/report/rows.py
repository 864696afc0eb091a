"""A row of the leaderboard: one setting, with its repeats."""

import json
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.report.digits import rounded
from runner.report.noise import Lead, margin
from runner.report.runs import StoredRun, identity
from runner.system.terminal import shown

STOPPED = ("pruned", "paused")  # by their sweep, which is no failure
LACKING = "-"  # in the place of a key that a config does not have


@dataclass
class Stop:
    """Where a pruned, paused or running run stands."""

    run: str
    status: str
    step: int
    value: float | None

    def __str__(self) -> str:
        return f"{self.run}: step {self.step}" + ("" if self.value is None else f": {self.value}")


@dataclass
class Row:
    config: dict[str, Any]
    runs: list[StoredRun] = field(default_factory=list)
    values: list[float] = field(default_factory=list)  # of the finished runs
    unranked: list[StoredRun] = field(default_factory=list)
    copies: dict[str, str] = field(default_factory=dict)  # the runs that are not counted, each with its original
    caveats: dict[str, list[str]] = field(default_factory=dict)
    counted: list[StoredRun] = field(default_factory=list)  # whose `values` those are
    stops: list[Stop] = field(default_factory=list)  # of the unranked runs that are pruned or paused
    running: list[Stop] = field(default_factory=list)  # the latest scores of the runs that are going
    columns: dict[str, list[float]] = field(default_factory=dict)  # like `values`, for the board's further columns
    rank: int | None = None
    lead: Lead | None = None  # of the winner over the second

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def std(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def metrics(self) -> dict[str, float | None]:
        return {name: statistics.fmean(values) if values else None for name, values in self.columns.items()}

    def lacks(self, key: str) -> bool:
        """Whether the None of `config` stands for no such key, and not for a key that is null."""
        return self.config.get(key) is None and not any(key in run.settings for run in self.runs)

    def cell(self, key: str) -> str:
        return LACKING if self.lacks(key) else text(self.config[key])

    @property
    def tags(self) -> str:
        """Such as "baseline, slow (1 of 3)"."""
        counts, total = Counter(name for run in self.runs for name in set(run.tags)), len(self.runs)
        return ", ".join(name + f" ({count} of {total})" * (count < total) for name, count in sorted(counts.items()))

    @property
    def note(self) -> str:
        return "; ".join(sorted({run.note for run in self.runs} - {""}))

    def failures(self) -> list[dict[str, str]]:
        return [
            {"run": run.path, "status": run.status, "cause": run.cause or _NO_CAUSE.get(run.status, "")}
            for run in self.unranked
            if run.status not in STOPPED
        ]

    def unranked_counts(self) -> Counter[str]:
        return Counter("no value" if run.status == "finished" else run.status for run in self.unranked)

    def stopped(self, status: str) -> list[Stop]:
        return [stop for stop in self.stops if stop.status == status]

    def is_all(self, status: str) -> bool:
        return len(self.stopped(status)) == len(self.runs)

    @property
    def stop_value(self) -> float | None:
        return leading_value(self.stops)

    @property
    def where_stopped(self) -> str:
        """Such as "pruned at step 30 with 0.81"."""
        return self._where(self.stops)

    @property
    def progress(self) -> str:
        """Of the repeats that are not in the mean, such as "2 running at step 30 with 0.81; 1 failed"."""
        counts = sorted(self.unranked_counts().items())
        others = [self._some(count) + status for status, count in counts if status not in (*STOPPED, "running")]
        return "; ".join(filter(None, [self._where(self.running), self.where_stopped, *others]))

    def _where(self, stops: list[Stop]) -> str:
        if not stops:
            return ""
        statuses = " or ".join(sorted({stop.status for stop in stops}, reverse=True))
        steps, value = span([stop.step for stop in stops]), span([leading_value(stops)])
        return f"{self._some(len(stops))}{statuses} at step {steps}{value and f' with {value}'}"

    def _some(self, count: int) -> str:
        return f"{count} " * (count < len(self.runs))

    def by_repeat(self) -> dict[str, float]:
        return {identity(run.repeat): value for run, value in zip(self.counted, self.values, strict=True)}

    def as_json(self) -> dict[str, Any]:
        numbers = {"mean": self.mean, "std": self.std, "n": len(self.values), "margin": margin(self.values)}
        runs = {"runs": [run.path for run in self.runs], "failed": self.failures(), "copies": self.copies}
        stops = {status: list(map(vars, self.stopped(status))) for status in STOPPED}
        lead = self.lead and vars(self.lead) | {"within_noise": self.lead.within_noise}
        more = {"rank": self.rank, "lead": lead, "metrics": self.metrics, "running": list(map(vars, self.running))}
        labels = {
            "tags": sorted({name for run in self.runs for name in run.tags}),
            "notes": {run.path: run.note for run in self.runs if run.note},
        }
        return {"config": self.config, **numbers, **runs, "caveats": self.caveats, **more, **stops, **labels}


_NO_CAUSE = {
    "finished": "it has no value of the metric",
    "killed": "its process ended without recording why",
    "deleted": "its directory is gone, and `runner resume` on its sweep would run it again",
}


def leading_value(stops: Sequence[Stop]) -> float | None:
    """The mean of the repeats that have come furthest."""
    furthest = max((stop.step for stop in stops), default=0)
    values = [stop.value for stop in stops if stop.value is not None and stop.step >= 0.9 * furthest]
    return statistics.fmean(values) if values else None


def text(value: object) -> str:
    """A config value as it would be typed."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def span(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None]
    ends = (shown(rounded(end, 4)) for end in (min(known), max(known))) if known else ()
    return " to ".join(dict.fromkeys(ends))
