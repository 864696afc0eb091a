"""How each run is doing now, from its record, its lock and the end of its metrics."""

import os
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.paths import enclosing_sweep
from runner.config.run_identity import caveats
from runner.errors import ConfigError
from runner.report.runs import StoredRun, find_runs, folders_under
from runner.report.where import matching
from runner.store.run_dir import SWEEP_FILE, RunDir, is_locked, lock_host, parse_row, resume_command
from runner.store.sweep_record import StoredSweep
from runner.store.tags import read_tags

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
    metric: str | None = None  # monitor.metric
    score: float | None = None  # its latest value
    tags: tuple[str, ...] = ()
    user_note: str = ""
    alive: bool = False  # whether a process works on it or on its sweep


def states(directories: Iterable[str]) -> list[State]:
    found: dict[str, State] = {}
    for directory in directories:
        for state in _walk(directory):
            found.setdefault(os.path.realpath(state.run), state)
    for state in found.values():
        state.alive = state.alive or state.status in ("running", "stalled")
        try:
            tags = read_tags(state.run)
            state.tags, state.user_note = tags.names, tags.note
        except ConfigError as error:
            state.note = "; ".join(filter(None, [state.note, str(error)]))
    return list(found.values())


def chosen(found: list[State], directories: Iterable[str], where: Sequence[str] | None) -> list[State]:
    if not where:
        return found
    stored = {run.path: run for run in find_runs(directories, may_be_empty=True)}
    runs = [stored.get(state.run) or StoredRun(state.run, {}) for state in found]
    for run, state in zip(runs, found, strict=True):
        run.status = state.status  # as the table shows it, such as `stalled` or `waiting`
    paths = {run.path for run in matching(runs, where)}
    return [state for state in found if state.run in paths]


def _walk(directory: str) -> Iterator[State]:
    for folder, children, files in folders_under(directory):
        if "run.json" in files:
            children.clear()
            yield _state(folder)
        elif SWEEP_FILE in files:
            children.clear()
            yield from _jobs(folder)
        elif ".lock" in files and is_locked(Path(folder)):  # A sweep checks its jobs before it writes its record.
            yield State(folder, "starting", alive=True)


def _jobs(folder: str) -> Iterator[State]:
    alive, sweep = is_locked(Path(folder)), StoredSweep(Path(folder))
    try:
        record = sweep.read()
    except ConfigError as error:
        yield State(folder, "unreadable", note=str(error))
        return
    pending = "waiting" if alive else "not started"
    for name in record["jobs"]:
        job = os.path.join(folder, name)
        state = _state(job) if RunDir(job).exists() else State(job, "deleted" if sweep.is_deleted(name) else pending)
        state.alive = alive
        yield state
    if alive and (search := record.get("search")):
        left = search["n_trials"] - len(record["jobs"]) // len(search.get("repeats") or [[]])
        yield from [State(folder, pending, note=f"trials still to draw: {left}", alive=True)] * (left > 0)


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
    if monitor := record.get("monitor"):
        state.metric, state.score = monitor["metric"], record.get("metrics", {}).get(monitor["metric"])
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
        score = f"{state.metric} {state.score:.4g}" if state.score is not None else ""
        notes = [score, _awaited(Path(folder)) * (status == "paused")]
        state.note = "; ".join(filter(None, notes))
    else:
        state.note = StoredRun(folder, record).cause or record.get("stop_reason") or "; ".join(caveats(record))
    return state


def _awaited(job: Path) -> str:
    sweep = enclosing_sweep(job.absolute()) or job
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
