"""Runs grouped over their repeats, and ranked by one metric."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.config.metrics import guess_mode
from runner.config.run_identity import caveats
from runner.errors import ConfigError, suggestion
from runner.report.digits import kept_apart, rounded
from runner.report.noise import LEVEL, Lead, lead
from runner.report.runs import StoredRun, differences, identity
from runner.report.spreadsheet import csv_text
from runner.system.terminal import console, plain_table, printable, shown, table

_STOPPED = ("pruned", "paused")  # by their sweep, which is no failure
_MOST_STOPPED, _MOST_COLUMNS = 10, 4  # in a table


@dataclass
class Stop:
    """Where a pruned or paused run stands."""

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
    metrics: dict[str, float | None] = field(default_factory=dict)  # the means of the board's further columns
    rank: int | None = None
    lead: Lead | None = None  # of the winner over the second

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
            if run.status not in _STOPPED
        ]

    def unranked_counts(self) -> Counter[str]:
        return Counter("no value" if run.status == "finished" else run.status for run in self.unranked)

    def stopped(self, status: str) -> list[Stop]:
        return [stop for stop in self.stops if stop.status == status]

    def is_all(self, status: str) -> bool:
        return len(self.stopped(status)) == len(self.runs)

    @property
    def stop_value(self) -> float | None:
        """Of the repeats that have come furthest."""
        furthest = max((stop.step for stop in self.stops), default=0)
        values = [stop.value for stop in self.stops if stop.value is not None and stop.step >= 0.9 * furthest]
        return statistics.fmean(values) if values else None

    @property
    def where_stopped(self) -> str:
        """Such as "pruned at step 30 with 0.81"."""
        if not self.stops:
            return ""
        count = f"{len(self.stops)} " * (len(self.stops) < len(self.runs))
        statuses = " or ".join(filter(self.stopped, _STOPPED))
        steps, value = _span([stop.step for stop in self.stops]), _span([self.stop_value])
        return f"{count}{statuses} at step {steps}{value and f' with {value}'}"

    def by_repeat(self) -> dict[str, float]:
        return {identity(run.repeat): value for run, value in zip(self.counted, self.values, strict=True)}

    def as_json(self) -> dict[str, Any]:
        numbers = {"mean": self.mean, "std": self.std, "n": len(self.values)}
        runs = {"runs": [run.path for run in self.runs], "failed": self.failures(), "copies": self.copies}
        stops = {status: list(map(vars, self.stopped(status))) for status in _STOPPED}
        margin = self.lead and vars(self.lead) | {"within_noise": self.lead.within_noise}
        more = {"rank": self.rank, "lead": margin, "metrics": self.metrics, **stops}
        return {"config": self.config, **numbers, **runs, "caveats": self.caveats, **more}


_NO_CAUSE = {"finished": "it has no value of the metric", "killed": "its process ended without recording why"}


class Leaderboard:
    def __init__(
        self,
        runs: list[StoredRun],
        metric: str | None = None,
        mode: str | None = None,
        best: bool = False,
        columns: Sequence[str] | None = None,
    ) -> None:
        self.runs, self.best = runs, best
        self.metric, self.mode = _ranking(runs, metric, mode)
        self.rows = sorted(self._grouped(), key=self._order)
        self.keys = list(self.rows[0].config)
        if metric and not self.rows[0].values and (finished := [r for r in runs if r.status == "finished"]):
            names = {name for row in finished[0].series() for name in row} - {"iter", "eta"}
            raise ConfigError(f'--metric: no run has "{metric}". {suggestion(metric, names)}')
        self.columns, self._has_chosen_columns = self._add_columns(columns), bool(columns)  # They never rank.
        ranked = [row for row in self.rows if row.values]
        for place, row in enumerate(ranked, 1):
            row.rank = place
        if len(ranked) > 1:
            ranked[0].lead = lead(ranked[0].by_repeat(), ranked[1].by_repeat())

    @property
    def title(self) -> str:
        better = "higher" if self.mode == "max" else "lower"
        return f"{'best' if self.best else 'final'} {self.metric} ({better} is better)"

    def left_out(self) -> list[dict[str, str]]:
        """The runs that are in no mean, or in one with a caveat, with the reasons. Not the pruned or paused."""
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

    def notes(self) -> list[str]:
        """What makes the winner doubtful, or its row easy to misread."""
        winner = self.rows[0]
        notes: list[str] = []
        if not winner.values:
            return notes
        if winner.lead and winner.lead.within_noise:
            notes.append(
                f"The lead of #1 over #2, {winner.lead.size:.2g}, is within the noise of their repeats "
                f"({winner.lead.test}, p = {winner.lead.p:.2g}, not below {LEVEL})."
            )
        elif not winner.lead and {len(row.values) > 1 for row in self.rows[:2] if row.values} == {True, False}:
            notes.append("The lead of #1 over #2 may be noise: one of them has a single value.")
        if self.best and self.columns:
            notes.append("The other metrics are those of the final weights. `runner eval --best` scores the best ones.")
        if winner.unranked:
            counts = ", ".join(f"{count} {status}" for status, count in winner.unranked_counts().items())
            notes.append(f"The mean of #1 has only {len(winner.values)} of its {len(winner.runs)} repeats: {counts}.")
        return notes

    def csv(self) -> str:
        stopped = [status for status in _STOPPED if any(row.stopped(status) for row in self.rows)]
        return csv_text(
            [*self.keys, "mean", "std", "n", "runs", "failed", *stopped, *self.columns],
            (
                [
                    *row.config.values(),
                    *(row.mean, row.std, len(row.values)),
                    "; ".join(run.path for run in row.runs),
                    "; ".join(": ".join(filter(None, failure.values())) for failure in row.failures()),
                    *("; ".join(map(str, row.stopped(status))) for status in stopped),
                    *row.metrics.values(),
                ]
                for row in self.rows
            ),
        )

    def show(self) -> None:
        screen = console()
        screen.print(printable(f"Ranked by {self.title}"), style="bold")
        hidden = {s: [row for row in self.rows if row.is_all(s)][_MOST_STOPPED:] for s in _STOPPED}
        hidden_ids = {id(row) for rows in hidden.values() for row in rows}
        rows = [row for row in self.rows if id(row) not in hidden_ids]
        extra = self.columns[: None if self._has_chosen_columns else _MOST_COLUMNS]
        ends = [row.where_stopped or ("" if row.values else row.runs[0].status) for row in rows]
        columns: list[tuple[str, list[Any]]] = [
            ("#", [f"{row.rank or '-'}{'*' * bool(row.caveats)}" for row in rows]),
            *((key, list(map(text, kept_apart([row.config[key] for row in rows])))) for key in self.keys),
            ("mean", kept_apart([row.mean for row in rows], most=6)),
            ("std", [rounded(row.std, 2) for row in rows]),
            ("n", [len(row.values) for row in rows]),
            *((name, [rounded(row.metrics[name], 4) for row in rows]) for name in extra),
            *([("stopped", ends)] if any(ends) else []),
            ("run", [_first(row.runs) for row in rows]),
        ]
        names, lines = [name for name, _ in columns], list(zip(*(cells for _, cells in columns), strict=True))
        if screen.is_terminal and len(lines) <= 100:
            screen.print(table(names, lines))
        else:
            print(plain_table(names, lines))
        for status, more in hidden.items():
            if stops := [stop for row in more for stop in row.stops]:
                steps, values = _span([stop.step for stop in stops]), _span([row.stop_value for row in more])
                print(f"{len(more)} more {status} at step {steps}{values and f' with {values}'}. --csv lists them.")
        if unseen := self.columns[len(extra) :]:
            print(f"{len(unseen)} more test/ metrics are in --csv, and --column chooses among them.")
        for line in [": ".join(filter(None, failure.values())) for failure in self.left_out()] + self.notes():
            print(printable(line))

    def _order(self, row: Row) -> tuple[int, float, float]:
        """Ranked rows, then those that stopped, the furthest first, then the rest."""
        sign = -1 if self.mode == "max" else 1
        if row.mean is not None:
            return 0, 0, sign * row.mean
        if not row.stops:
            return 2, 0, 0
        # As a share of the run, since a rung has another step for each batch size.
        done = (r.record.get("step", 0) / (r.record.get("total_steps") or 1) for r in row.runs if r.status in _STOPPED)
        return 1, -round(max(done), 2), math.inf if row.stop_value is None else sign * row.stop_value

    def _add_columns(self, chosen: Sequence[str] | None) -> list[str]:
        finals = [[run.record.get("metrics", {}) for run in row.counted] for row in self.rows]
        known = {name: None for metrics in finals for each in metrics for name, v in each.items() if v is not None}
        for name in chosen or ():
            if name not in known:
                raise ConfigError(f'--column: no ranked run has "{name}". {suggestion(name, known)}')
        tests = [name for name in known if name.startswith("test/") and name != self.metric]
        twin = self.metric.replace("val/", "test/", 1)
        names = list(dict.fromkeys(chosen or sorted(tests, key=lambda name: name != twin)))
        for row, metrics in zip(self.rows, finals, strict=True):
            for name in names:  # A mean of fewer runs than the row's n would mislead.
                values = [each.get(name) for each in metrics]
                row.metrics[name] = statistics.fmean(values) if values and None not in values else None
        return names

    def _grouped(self) -> list[Row]:
        """One row for each setting. A second run of the same seed starts another row, and a copy is left out."""
        rows: dict[tuple[str, int], Row] = {}
        counted: dict[tuple[str, str], list[StoredRun]] = {}
        pairs = zip(self.runs, differences(self.runs), strict=True)
        for run, config in sorted(pairs, key=lambda pair: pair[0].is_derived):
            setting = identity(config) if "config" in run.record else run.path
            value = self._value(run, self.best) if run.status == "finished" else None
            earlier = [] if value is None else counted.setdefault((setting, identity(run.repeat)), [])
            if original := next(filter(run.is_copy_of, earlier), None):
                rows[setting, earlier.index(original)].copies[run.path] = original.path
                continue
            row = rows.setdefault((setting, len(earlier)), Row(config))
            row.runs.append(run)
            if value is None:
                row.unranked.append(run)
                if run.status in _STOPPED:
                    row.stops.append(Stop(run.path, run.status, run.record.get("step", 0), self._value(run, False)))
            else:
                row.values.append(value)
                row.counted.append(run)
                earlier.append(run)
                if found := caveats(run.record, self.best):
                    row.caveats[run.path] = found
        if any(repeat for _, repeat in rows):
            for (_, repeat), row in rows.items():
                row.config["run of its seed"] = repeat + 1
        return list(rows.values())

    def _value(self, run: StoredRun, best: bool) -> float | None:
        record = run.record
        if best and record.get("best") and record.get("monitor") == {"metric": self.metric, "mode": self.mode}:
            return record["best"]["value"]
        if not best and self.metric in record["metrics"]:
            return record["metrics"][self.metric]
        values = [row[self.metric] for row in run.series() if isinstance(row.get(self.metric), int | float)]
        pick = max if self.mode == "max" else min
        return None if not values else pick(values) if best else values[-1]


def text(value: object) -> str:
    """A config value as it would be typed."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _span(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None]
    ends = (shown(rounded(end, 4)) for end in (min(known), max(known))) if known else ()
    return " to ".join(dict.fromkeys(ends))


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
