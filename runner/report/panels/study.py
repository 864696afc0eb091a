"""What several panels need to know of the runs: their sweeps, short names, ends and comparable scores."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.errors import ConfigError
from runner.report.leaderboard import Leaderboard, Row, text
from runner.report.runs import StoredRun
from runner.store.sweep_record import StoredSweep, SweepRecord


@dataclass
class Sweep:
    name: str  # its directory
    record: SweepRecord
    rows: dict[str, Row] = field(default_factory=dict)  # by the numbers of its jobs that are in the report


@dataclass
class Scores:
    name: str
    mode: str
    settings: list[tuple[Row, float | None]]  # the best first, and those that diverged last, with no score


class Study:
    def __init__(self, board: Leaderboard, only: Sweep | None = None) -> None:
        """`only` leaves out the settings of all other sweeps and runs."""
        self.board, self.only = board, only
        own = set(map(id, only.rows.values() if only else board.rows))
        self.rows = [row for row in board.rows if id(row) in own]
        self.runs = [(run, row) for row in self.rows for run in row.runs]
        keys = [key for key in board.keys if len({text(row.config.get(key)) for row in self.rows}) > 1 or not only]
        self.keys = [key for key in keys if key != "run of its seed"]
        self._names = {os.path.realpath(run.path): run.path for run in board.runs}

    def name(self, path: str) -> str:
        """As the table has it."""
        return self._names.get(os.path.realpath(path)) or os.path.relpath(path)

    def setting(self, row: Row) -> list[str]:
        return [f"{key}={row.cell(key)}" for key in self.keys if not row.lacks(key)]

    @cached_property
    def sweeps(self) -> list[Sweep]:
        if self.only:
            return [self.only]
        rows = {Path(run.path).resolve(): row for run, row in self.runs}
        found = []
        for folder in sorted({folder for path in rows for folder in path.parents}):
            if os.path.exists((stored := StoredSweep(folder)).record_file):
                with suppress(ConfigError):  # It lies above what was asked for, and may not even be runner's.
                    record = stored.read()
                    jobs = enumerate((folder / job).resolve() for job in record["jobs"])
                    if own := {str(number): rows[job] for number, job in jobs if job in rows}:
                        found.append(Sweep(os.path.relpath(folder), record, own))
        return found

    @cached_property
    def space(self) -> dict[str, dict[str, Any]]:
        """What searches drew each key from."""
        spaces = (sweep.record["search"]["space"] for sweep in self.sweeps if "search" in sweep.record)
        return {key.lstrip("+"): dimension for each in spaces for key, dimension in each.items()}

    @cached_property
    def scores(self) -> Scores:
        """Each setting's score. In a pruned sweep it is that of the first rung, as survivors are no fair sample."""
        board = self.board
        name, mode = f"{'best' if board.best else 'final'} {board.metric}", board.mode
        known = [(row, row.mean) for row in self.rows]
        if len(self.sweeps) == 1 and any(run.status == "pruned" for run, _ in self.runs):
            (sweep,) = self.sweeps
            if (first := rung_scores(sweep, 0)) and (monitor := monitor_of(sweep)):
                name, mode = f"{monitor['metric']} at rung 1", monitor["mode"]
                known = [(sweep.rows[job], score) for job, score in first.items()]
        diverged = [row for row in self.rows if not row.values and any(r.status == "diverged" for r in row.runs)]
        last = set(map(id, diverged))  # whatever they had at the rung
        scored = [(row, x) for row, x in known if x is not None and math.isfinite(x) and id(row) not in last]
        scored.sort(key=lambda pair: pair[1], reverse=mode == "max")
        return Scores(name, mode, [*scored, *((row, None) for row in diverged)])


def rung_scores(sweep: Sweep, rung: int) -> dict[str, float | None]:
    """A rung has several judgements where a resume added trials."""
    judgements = [each for each in sweep.record.get("judgements", []) if each["rung"] == rung]
    return {job: score for each in judgements for job, score in each["scores"].items() if job in sweep.rows}


def monitor_of(sweep: Sweep) -> dict[str, str] | None:
    return next((m for row in sweep.rows.values() for run in row.runs if (m := run.record.get("monitor"))), None)


def last_step(run: StoredRun) -> int:
    """The steps that it has done. The log of a run that died or still trains is ahead of its record."""
    step = run.record.get("step", 0)
    if step and run.status in ("finished", "interrupted", "paused", "pruned"):
        return step
    return max([step, *(row["iter"] + 1 for row in run.series())])


def are_numbers(values: list[Any]) -> bool:
    return all(type(value) in (int, float) and math.isfinite(value) for value in values)
