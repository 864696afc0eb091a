"""How each run is doing now, from its record, its lock and the end of its metrics."""

import os
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.run_identity import caveats
from runner.errors import ConfigError
from runner.report.runs import StoredRun, folders_under
from runner.store.run_dir import SWEEP_FILE, RunDir, is_locked, lock_host, parse_row, resume_command
from runner.store.sweep_record import StoredSweep

_TAILS = (2**13, 2**18, 2**24)  # bytes; rows from `run.log` can lie between the last loss and the end


@dataclass
class State:
    run: str
    status: str
    step: int | None = None
    total_steps: int | None = None
    loss: float | None = None
    seconds_left: float | None = None
    seconds_quiet: float | None = None  # since the last sign of work
    host: str | None = None
    note: str = ""


def states(directories: Iterable[str]) -> list[State]:
    found: dict[str, State] = {}
    for directory in directories:
        for state in _walk(directory):
            found.setdefault(os.path.realpath(state.run), state)
    return list(found.values())


def _walk(directory: str) -> Iterator[State]:
    for folder, children, files in folders_under(directory):
        if "run.json" in files:
            children.clear()
            yield _state(folder)
        elif SWEEP_FILE in files:
            try:
                jobs = [os.path.join(folder, name) for name in StoredSweep(Path(folder)).read()["jobs"]]
            except ConfigError as error:
                yield State(folder, "unreadable", note=str(error))
                continue
            children.clear()
            pending = "waiting" if is_locked(Path(folder)) else "not started"
            yield from (_state(job) if RunDir(job).exists() else State(job, pending) for job in jobs)


def _state(folder: str) -> State:
    run = RunDir(folder)
    was_locked = is_locked(run.path)  # Before and after, or a run that ends or begins meanwhile would seem killed.
    try:
        record = run.read()
    except ConfigError as error:
        return State(folder, "unreadable", note=str(error))
    row, torn = _last_row(run.metrics)
    status = record.get("status", "unreadable")
    state = State(folder, status, record.get("step"), record.get("total_steps"), row.get("loss"))
    state.host = lock_host(run.path)
    if row and status in ("running", "failed", "diverged"):
        state.step = max(state.step or 0, row["iter"] + 1)
    # Some shared file systems show a lock only on the host that holds it.
    elsewhere = state.host not in (None, socket.gethostname())
    if was_locked or (status == "running" and (elsewhere or is_locked(run.path))):
        last_sign = max(map(_changed, (run.path / ".lock", run.metrics, run.log, run.record_file)))
        state.seconds_quiet = quiet = max(time.time() - last_sign, 0)
        minutes = record.get("config", {}).get("launcher", {}).get("timeout_minutes", 30)
        pace = row.get("time") or 0
        state.status = "stalled" if quiet > max(minutes * 60, 10 * pace) else "running"
        starting = status != "running" or state.total_steps is None
        if pace and not starting and state.status == "running":
            state.seconds_left = pace * max((state.total_steps or 0) - (state.step or 0), 0)
        silent = f"no sign of work for {duration(quiet)}" * (quiet > 60 or state.status == "stalled")
        state.note = "; ".join(filter(None, ["starting" * starting, f"on {state.host}" * elsewhere, silent]))
    elif status == "running":
        state.status, state.note = "killed", f"To continue: {resume_command(Path(folder))}"
    elif torn or (not row and state.step and run.metrics.exists() and not run.metrics.stat().st_size):
        state.note = f"metrics.jsonl is damaged. To repair it: {resume_command(Path(folder))}"
    elif status in ("pruned", "paused"):
        monitor = record.get("monitor")
        metric = monitor.get("metric", "") if monitor else ""
        value = record.get("metrics", {}).get(metric)
        notes = [f"{metric} {value:.4g}" if value is not None else "", _awaited(Path(folder)) * (status == "paused")]
        state.note = "; ".join(filter(None, notes))
    else:
        state.note = StoredRun(folder, record).cause or record.get("stop_reason") or "; ".join(caveats(record))
    return state


def _awaited(job: Path) -> str:
    sweep = next((parent for parent in job.absolute().parents if (parent / SWEEP_FILE).exists()), job)
    return "waits for other jobs" if is_locked(sweep) else f"To continue: {resume_command(sweep)}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _changed(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _last_row(path: Path) -> tuple[dict[str, Any], bool]:
    """The last row of training, and whether a torn line follows it."""
    torn = False
    with suppress(OSError), path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        for tail in _TAILS:
            start = file.seek(max(size - tail, 0))
            for line in reversed(file.read(size - start).splitlines()[start > 0 :]):
                row = parse_row(line)
                torn = torn or row is None
                if row and "eta" in row:
                    return row, torn
            if not start:
                break
    return {}, torn
