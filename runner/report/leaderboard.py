"""Runs grouped over seeds and folds, and ranked by one metric."""

import json
import statistics
from dataclasses import dataclass, field
from typing import Any

from runner.config.metrics import guess_mode
from runner.errors import ConfigError, suggestion
from runner.origins import caveats
from runner.report.runs import StoredRun, differences, identity
from runner.report.spreadsheet import csv_text
from runner.terminal import console, plain_table, printable, table


@dataclass
class Row:
    config: dict[str, Any]
    runs: list[StoredRun] = field(default_factory=list)
    values: list[float] = field(default_factory=list)  # of the finished runs
    unranked: list[StoredRun] = field(default_factory=list)
    copies: dict[str, str] = field(default_factory=dict)  # the runs that are not counted, each with its original
    caveats: dict[str, list[str]] = field(default_factory=dict)

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def std(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    def failures(self) -> list[dict[str, str]]:
        return [
            {"run": run.path, "status": run.status, "cause": run.cause or _NO_CAUSE.get(run.status, "")}
            for run in self.unranked
        ]

    def as_json(self) -> dict[str, Any]:
        numbers = {"mean": self.mean, "std": self.std, "n": len(self.values)}
        runs = {"runs": [run.path for run in self.runs], "failed": self.failures(), "copies": self.copies}
        return {"config": self.config, **numbers, **runs, "caveats": self.caveats}


_NO_CAUSE = {"finished": "it has no value of the metric", "killed": "its process ended without a word"}


class Leaderboard:
    def __init__(
        self, runs: list[StoredRun], metric: str | None = None, mode: str | None = None, best: bool = False
    ) -> None:
        self.runs, self.best = runs, best
        self.metric, self.mode = _ranking(runs, metric, mode)
        sign = -1 if self.mode == "max" else 1
        self.rows = sorted(self._grouped(), key=lambda row: (row.mean is None, sign * (row.mean or 0)))
        self.keys = list(self.rows[0].config)
        if metric and not self.rows[0].values and (finished := [r for r in runs if r.status == "finished"]):
            names = {name for row in finished[0].series() for name in row} - {"iter", "eta"}
            raise ConfigError(f'--metric: no run has "{metric}". {suggestion(metric, names)}')

    @property
    def title(self) -> str:
        better = "higher" if self.mode == "max" else "lower"
        return f"{'best' if self.best else 'final'} {self.metric} ({better} is better)"

    def left_out(self) -> list[dict[str, str]]:
        """The runs that are in no mean, or in one with a caveat, with the reasons."""
        copies = [
            {"run": path, "status": "not counted", "cause": f"it is a copy of {original}"}
            for row in self.rows
            for path, original in row.copies.items()
        ]
        doubts = [
            {"run": run.path, "status": "counted, but", "cause": caveat}
            for row in self.rows
            for run in row.runs
            for caveat in row.caveats.get(run.path, ())
        ]
        return [failure for row in self.rows for failure in row.failures()] + copies + doubts

    def csv(self) -> str:
        return csv_text(
            [*self.keys, "mean", "std", "n", "runs", "failed"],
            (
                [
                    *row.config.values(),
                    *(row.mean, row.std, len(row.values)),
                    "; ".join(run.path for run in row.runs),
                    "; ".join(": ".join(filter(None, failure.values())) for failure in row.failures()),
                ]
                for row in self.rows
            ),
        )

    def show(self) -> None:
        screen = console()
        screen.print(printable(f"Ranked by {self.title}"), style="bold")
        columns = ["#", *self.keys, "mean", "std", "n", "run"]
        lines = [
            [
                f"{place}{'*' * bool(row.caveats)}",
                *map(text, row.config.values()),
                row.mean,
                row.std,
                len(row.values),
                _first(row.runs),
            ]
            for place, row in enumerate(self.rows, 1)
        ]
        if screen.is_terminal and len(lines) <= 100:
            screen.print(table(columns, lines))
        else:
            print(plain_table(columns, lines))
        for failure in self.left_out():
            print(printable(": ".join(filter(None, failure.values()))))

    def _grouped(self) -> list[Row]:
        """A row has each seed and fold once. A further run of those goes to a further row, and a copy to none."""
        rows: dict[tuple[str, int], Row] = {}
        counted: dict[tuple[str, int | None, int | None], list[StoredRun]] = {}
        pairs = zip(self.runs, differences(self.runs), strict=True)
        for run, config in sorted(pairs, key=lambda pair: bool(pair[0].record.get("parent"))):
            setting = identity(config) if "config" in run.record else run.path
            value = self._value(run) if run.status == "finished" else None
            earlier = [] if value is None else counted.setdefault((setting, run.seed, run.fold), [])
            if original := next(filter(run.is_copy_of, earlier), None):
                rows[setting, earlier.index(original)].copies[run.path] = original.path
                continue
            row = rows.setdefault((setting, len(earlier)), Row(config))
            row.runs.append(run)
            if value is None:
                row.unranked.append(run)
            else:
                row.values.append(value)
                earlier.append(run)
                if found := caveats(run.record, self.best):
                    row.caveats[run.path] = found
        if any(repeat for _, repeat in rows):
            for (_, repeat), row in rows.items():
                row.config["run of its seed"] = repeat + 1
        return list(rows.values())

    def _value(self, run: StoredRun) -> float | None:
        record = run.record
        if self.best and record.get("best") and record.get("monitor") == {"metric": self.metric, "mode": self.mode}:
            return record["best"]["value"]
        if not self.best and self.metric in record["metrics"]:
            return record["metrics"][self.metric]
        values = [row[self.metric] for row in run.series() if isinstance(row.get(self.metric), int | float)]
        pick = max if self.mode == "max" else min
        return None if not values else pick(values) if self.best else values[-1]


def text(value: Any) -> str:
    """A config value as it would be typed."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _first(runs: list[StoredRun]) -> str:
    return runs[0].path + (f" +{len(runs) - 1}" if len(runs) > 1 else "")


def _without_set(metric: str, runs: list[StoredRun]) -> str:
    """A set's name says nothing of which way is better."""
    name, _, rest = metric.removeprefix("val/").partition("/")
    is_set = any(f"val.{name}" in run.record.get("data", {}).get("splits", ()) for run in runs)
    return f"val/{rest}" if rest and is_set else metric


def _ranking(runs: list[StoredRun], metric: str | None, mode: str | None) -> tuple[str, str]:
    monitors = {(m["metric"], m["mode"]) for run in runs if (m := run.record.get("monitor"))}
    if metric is None:
        names = sorted({name for name, _ in monitors})
        if len(names) > 1:
            raise ConfigError(f"The runs monitor different metrics ({', '.join(names)}). Choose one with --metric.")
        metric = names[0] if names else "loss"  # Runs without validation have only their training loss.
    modes = {known for name, known in monitors if name == metric}
    plain = _without_set(metric, runs)
    modes = modes or {known for name, known in monitors if _without_set(name, runs) == plain}
    mode = mode or (modes.pop() if len(modes) == 1 else None if modes else guess_mode(plain))
    if mode is None:
        names = sorted({name for run in runs for name in run.record.get("metrics", {})})
        near = "" if metric in names else f" {suggestion(metric, names)}"
        raise ConfigError(f'Is a lower or a higher "{metric}" better? Say so with --mode min or --mode max.{near}')
    return metric, mode
