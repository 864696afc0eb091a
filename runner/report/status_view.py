"""The table of `runner status`, printed once or kept up to date."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from runner.errors import ConfigError
from runner.report.status import State, chosen, duration, states
from runner.report.where import matching
from runner.store.run_dir import SWEEP_FILE, refuse_mirror
from runner.system.terminal import console, filled_columns, plain_table, printable

_COLUMNS = ("run", "status", "step", "loss", "left", "tags", "note")
_WATCHED = ("run", "status", "progress", "step", "loss", "score", "left", "tags", "note")
_FIRST = {"running": 0, "stalled": 0, "starting": 0, "failed": 1, "diverged": 1, "killed": 1, "paused": 2, "waiting": 3}
_BAR = 10
_LOOKS_AT_ENDED = 3  # a second apart, since a resume that was launched together with the watch has no lock yet


def as_text(
    found: list[State], directories: Sequence[str], where: Sequence[str] | None, columns: Sequence[str] = _COLUMNS
) -> str:
    if not found:
        return printable(f"No runs in {', '.join(directories)}{' match --where' * bool(where)}.")
    return _table(found, columns)


def watch(directories: Sequence[str], where: Sequence[str] | None) -> None:
    matching([], where)  # This refuses what is no comparison.
    for directory in directories:
        refuse_mirror(directory)
        if os.path.isfile(directory):
            raise ConfigError(f"{directory} is not a directory. Name runs, sweeps, or folders of them.")
    screen = console()
    found: list[State] = []
    if not screen.is_terminal or screen.is_dumb_terminal:
        printed: dict[str, object] = {}
        for found, summary in _looks(directories, where, every=5, awaits_new=False):
            now = {state.run: (state.status, state.step, state.score) for state in found}
            if changed := [state for state in found if printed.get(state.run) != now[state.run]]:
                print(_table(changed, _WATCHED))
            if changed or printed.get("") != summary:
                print(summary, flush=True)
            printed = {**now, "": summary}
        return
    # A folder of runs that have all ended may be about to get another.
    is_folder = not all(any(os.path.exists(f"{d}/{name}") for name in ("run.json", SWEEP_FILE)) for d in directories)
    try:
        with Live(console=screen, auto_refresh=False, transient=True) as live:
            for found, summary in _looks(directories, where, every=1, awaits_new=is_folder):
                live.update(_fitted(found, summary, screen), refresh=True)
    finally:  # Also after Ctrl-C, and with the rows that had no room.
        print(as_text(found, directories, where, _WATCHED))


def _looks(
    directories: Sequence[str], where: Sequence[str] | None, every: float, awaits_new: bool
) -> Iterator[tuple[list[State], str]]:
    """The rows and a line that sums them up, until no run is going."""
    was_going = False
    for look in count(1):
        began = time.monotonic()
        there = list(filter(os.path.isdir, directories))
        everything = states(there)
        is_going = any(state.alive for state in everything)
        was_going = was_going or is_going
        has_ended = not is_going and (was_going or (bool(everything) and not awaits_new))
        has_ended = has_ended and (was_going or len(there) == len(directories))
        is_over = has_ended and (was_going or look >= _LOOKS_AT_ENDED)
        try:
            found = chosen(everything, there, where)
            counts = Counter(state.status for state in found)
            summary = ", ".join(f"{number} {status}" for status, number in counts.items()) or "No run matches --where"
        except ConfigError as error:  # A metric or a tag may be yet to come.
            if has_ended:
                raise
            found, summary = [], str(error).rstrip(".")
        if not (is_going or has_ended):
            summary = f"Waiting for a run to start in {', '.join(directories)}"
        yield found, printable(f"{summary}.")
        if is_over:
            return
        pause = 1 if has_ended else every
        time.sleep(max(pause, 4 * (time.monotonic() - began)))  # Thousands of runs must not keep a core busy.


def _fitted(found: list[State], summary: str, screen: Console) -> Group:
    """One line for each run. If the screen is too low for all, those that are going come first."""
    room = max(screen.height - 3, 1)
    if len(found) > room:
        summary += f" {len(found) - room} more rows do not fit."
        found = sorted(found, key=lambda state: _FIRST.get(state.status, 4))[:room]
    lines = [*(_table(found, _WATCHED).splitlines() if found else ()), f"{summary} Ctrl-C stops watching."]
    return Group(*(Text(line, no_wrap=True, overflow="ellipsis") for line in lines))


def _table(found: list[State], columns: Sequence[str]) -> str:
    rows = [[cells[column] for column in columns] for cells in (_cells(s, "score" in columns) for s in found)]
    return plain_table(*filled_columns(columns, rows, only=["tags"]))


def _cells(state: State, with_score: bool) -> dict[str, object]:
    score = "" if state.score is None else f"{state.metric} {state.score:.4g}"
    note = state.note.removeprefix(score).removeprefix("; ") if with_score else state.note
    done = min((state.step or 0) / state.total_steps, 1) if state.total_steps else None
    return {
        "run": state.run,
        "status": state.status,
        "progress": None if done is None else f"{'#' * int(done * _BAR):.<{_BAR}}",
        "step": f"{state.step}/{state.total_steps}" if state.total_steps else state.step,
        "loss": state.loss,
        "score": score,
        "left": None if state.seconds_left is None else duration(state.seconds_left),
        "tags": " ".join(state.tags),
        "note": "; ".join(filter(None, [state.user_note, note])),
    }
