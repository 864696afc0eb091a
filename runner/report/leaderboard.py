"""Runs grouped over their repeats, and ranked by one metric."""

import math
from collections.abc import Sequence
from typing import Any

from runner.config.metrics import guess_mode
from runner.config.run_identity import caveats
from runner.errors import ConfigError, suggestion
from runner.report.digits import kept_apart, rounded
from runner.report.noise import LEVEL, lead
from runner.report.rows import LACKING, STOPPED, Row, Stop, leading_value, span, text
from runner.report.runs import StoredRun, differences, identity
from runner.report.spent import QUANTITIES, NotKnown, meter
from runner.report.spreadsheet import csv_text
from runner.system.terminal import console, plain_table, printable, table

_MOST_STOPPED, _MOST_COLUMNS = 10, 4  # in a table
Column = tuple[str, list[str]]  # a heading and its cells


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
        self.rows = sorted(self._grouped(), key=lambda row: (self._order(row), _by_config(row) if row.values else []))
        self.keys = list(self.rows[0].config)
        if metric and not self.rows[0].values and (finished := [r for r in runs if r.status == "finished"]):
            names = {name for row in finished[0].series() for name in row} - {"iter", "eta"}
            raise ConfigError(f'--metric: no run has "{metric}". {suggestion(metric, names)}')
        self.costs: list[str] = []  # those of the columns that are no metric
        self._unknown_costs: dict[tuple[str, str], str] = {}  # the first run for each quantity and reason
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
        stopped = [status for status in STOPPED if any(row.stopped(status) for row in self.rows)]
        running = [("running", ["; ".join(map(str, row.running)) for row in self.rows])]
        last = dict(_filled(running) + label_columns(self.rows))
        return csv_text(
            [*self.keys, "mean", "std", "n", "runs", "failed", *stopped, *self.columns, *last],
            (
                [
                    *row.config.values(),
                    *(row.mean, row.std, len(row.values)),
                    "; ".join(run.path for run in row.runs),
                    "; ".join(": ".join(filter(None, failure.values())) for failure in row.failures()),
                    *("; ".join(map(str, row.stopped(status))) for status in stopped),
                    *row.metrics.values(),
                    *(cells[place] for cells in last.values()),
                ]
                for place, row in enumerate(self.rows)
            ),
        )

    def show(self) -> None:
        screen = console()
        screen.print(printable(f"Ranked by {self.title}"), style="bold")
        hidden = {s: [row for row in self.rows if row.is_all(s)][_MOST_STOPPED:] for s in STOPPED}
        hidden_ids = {id(row) for rows in hidden.values() for row in rows}
        rows = [row for row in self.rows if id(row) not in hidden_ids]
        extra = self.columns[: None if self._has_chosen_columns else _MOST_COLUMNS]
        ends = [row.progress if row.stops or row.running or not row.values else "" for row in rows]
        columns: list[tuple[str, list[Any]]] = [
            ("#", [f"{row.rank or '-'}{'*' * bool(row.caveats)}" for row in rows]),
            *config_columns(rows),
            ("mean", kept_apart([row.mean for row in rows], most=6)),
            ("std", [rounded(row.std, 2) for row in rows]),
            ("n", [len(row.values) for row in rows]),
            *((name, [rounded(row.metrics[name], 4) for row in rows]) for name in extra),
            *_filled([("progress" if any(row.running for row in rows) else "stopped", ends)]),
            *label_columns(rows),
            ("run", [_first(row.runs) for row in rows]),
        ]
        names, lines = [name for name, _ in columns], list(zip(*(cells for _, cells in columns), strict=True))
        if screen.is_terminal and len(lines) <= 100:
            screen.print(table(names, lines))
        else:
            print(plain_table(names, lines))
        for status, more in hidden.items():
            if stops := [stop for row in more for stop in row.stops]:
                steps, values = span([stop.step for stop in stops]), span([row.stop_value for row in more])
                print(f"{len(more)} more {status} at step {steps}{values and f' with {values}'}. --csv lists them.")
        if unseen := self.columns[len(extra) :]:
            print(f"{len(unseen)} more test/ metrics are in --csv, and --column chooses among them.")
        for line in self.remarks():
            print(printable(line))

    def remarks(self) -> list[str]:
        """The lines below a table. Running jobs are in the table itself."""
        entries = [entry for entry in self.left_out() if entry["status"] != "running"]
        unknown = [f'The row of {path} has no "{name}": {why}.' for (name, why), path in self._unknown_costs.items()]
        return [": ".join(filter(None, entry.values())) for entry in entries] + unknown + self.notes()

    def _order(self, row: Row) -> tuple[int, float, float]:
        """Ranked rows, then those that are running, then those that stopped, the furthest first, then the rest."""
        sign = -1 if self.mode == "max" else 1
        if row.mean is not None:
            return 0, 0, sign * row.mean
        value = leading_value(row.running or row.stops)
        score = math.inf if value is None else sign * value
        if row.running:
            return 1, 0, score
        if not row.stops:
            return 3, 0, 0
        # As a share of the run, since a rung has another step for each batch size.
        done = (r.record.get("step", 0) / (r.record.get("total_steps") or 1) for r in row.runs if r.status in STOPPED)
        return 2, -round(max(done), 2), score

    def _add_columns(self, chosen: Sequence[str] | None) -> list[str]:
        finals = [[run.record.get("metrics", {}) for run in row.counted] for row in self.rows]
        known = {name: None for metrics in finals for each in metrics for name, v in each.items() if v is not None}
        self.costs = [name for name in QUANTITIES if name in (chosen or ()) and name not in known]
        for name in chosen or ():
            if name not in (valid := [*known, *QUANTITIES]):
                raise ConfigError(f'--column: no ranked run has "{name}". {suggestion(name, valid)}')
        tests = [name for name in known if name.startswith("test/") and name != self.metric]
        twin = self.metric.replace("val/", "test/", 1)
        names = list(dict.fromkeys(chosen or sorted(tests, key=lambda name: name != twin)))
        for row, metrics in zip(self.rows, finals, strict=True):
            for name in names:  # A mean of fewer runs than the row's n would mislead.
                values = [each.get(name) for each in metrics]
                row.columns[name] = [] if None in values else values
            row.columns |= {name: self._costs(row, name) for name in self.costs}
        return names

    def _costs(self, row: Row, quantity: str) -> list[float]:
        try:
            return [meter(run, quantity)(run.record.get("step", 0)) for run in row.counted]
        except NotKnown as error:
            self._unknown_costs.setdefault((quantity, str(error)), row.counted[0].path)
            return []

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
                if run.status in STOPPED:
                    row.stops.append(Stop(run.path, run.status, run.record.get("step", 0), self._value(run, False)))
                elif run.status == "running":
                    row.running.append(self._latest(run))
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

    def _latest(self, run: StoredRun) -> Stop:
        """From metrics.jsonl, which is ahead of run.json."""
        latest = Stop(run.path, run.status, 0, None)
        for row in run.series():
            if isinstance(row.get(self.metric), int | float):
                latest.step, latest.value = row["iter"] + 1, row[self.metric]
            elif latest.value is None:
                latest.step = row["iter"] + 1
        return latest

    def _value(self, run: StoredRun, best: bool) -> float | None:
        record = run.record
        if best and record.get("best") and record.get("monitor") == {"metric": self.metric, "mode": self.mode}:
            return record["best"]["value"]
        if not best and self.metric in record["metrics"]:
            return record["metrics"][self.metric]
        values = [row[self.metric] for row in run.series() if isinstance(row.get(self.metric), int | float)]
        pick = max if self.mode == "max" else min
        return None if not values else pick(values) if best else values[-1]


def config_columns(rows: list[Row]) -> list[Column]:
    columns = []
    for key in rows[0].config:
        short = zip(rows, kept_apart([row.config[key] for row in rows]), strict=True)
        columns.append((key, [LACKING if row.lacks(key) else text(value) for row, value in short]))
    return columns


def label_columns(rows: list[Row]) -> list[Column]:
    return _filled([("tags", [row.tags for row in rows]), ("note", [row.note for row in rows])])


def _filled(columns: list[Column]) -> list[Column]:
    return [(name, cells) for name, cells in columns if any(cells)]


def _by_config(row: Row) -> list[tuple[float, str]]:
    """Breaks ties, so that a ranking does not depend on the order of the jobs."""
    return [(v, "") if isinstance(v, int | float) else (math.inf, text(v)) for v in row.config.values()]


def _first(runs: list[StoredRun]) -> str:
    return min(runs, key=lambda run: run.status == "deleted").path + (f" +{len(runs) - 1}" if len(runs) > 1 else "")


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
