"""What other runs and sweeps need of a run, from their records alone."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from runner.config.paths import enclosing_sweep
from runner.config.tree import flatten
from runner.errors import ConfigError
from runner.report.runs import StoredRun, find_runs
from runner.store.run_dir import SWEEP_FILE, RunDir, is_locked
from runner.sweep.directory import SweepDir


class Needs:
    """Looks in and beside `directories`, in their sweeps, and in `outputs`."""

    def __init__(self, directories: Iterable[str]) -> None:
        self.files: dict[str, str] = {}  # by its real path, a run that needs the file
        self.steps: dict[tuple[str, int], str] = {}  # the same for a run's directory and a step
        self._unfinished: dict[Path, bool] = {}
        seen: dict[str, StoredRun] = {}
        for place in dict.fromkeys(["outputs", *(near for each in directories for near in _around(Path(each)))]):
            if os.path.isdir(place):
                seen |= {os.path.realpath(run.path): run for run in find_runs([place], may_be_empty=True)}
        self.unknown = [run.path for run in seen.values() if run.record.get("status") == "unreadable"]
        for run in seen.values():
            self.files |= dict.fromkeys(map(os.path.realpath, _named_files(run)), run.path)
            self.steps |= {(os.path.realpath(origin), step): run.path for origin, step in _origins(run)}

    def user_of(self, run: RunDir, path: Path, step: int) -> str | None:
        return self.files.get(os.path.realpath(path)) or self.steps.get((os.path.realpath(run.path), step))

    def held_by_sweep(self, run: RunDir) -> str | None:
        """Why the job's sweep may still need it. A sweep never returns to a finished job."""
        if not (path := _sweep_of(run.path)):
            return None
        if is_locked(path):
            return "its sweep is running"
        if run.status() != "pruned":
            return None
        if path not in self._unfinished:
            sweep, ended = SweepDir(path), {"finished", "pruned", "failed", "diverged"}
            statuses = {RunDir(path / job).status() for job in sweep.read()["jobs"]}
            self._unfinished[path] = bool(statuses - ended) or sweep.has_trials_left()
        return "its sweep is unfinished" if self._unfinished[path] else None


def _sweep_of(directory: Path) -> Path | None:
    return enclosing_sweep(directory.resolve())


def _around(directory: Path) -> Iterator[str]:
    """The directory, and the runs and sweeps beside it or beside its sweep."""
    yield str(directory)
    for name in ("run.json", SWEEP_FILE):
        for file in (_sweep_of(directory) or directory.resolve()).parent.glob(f"*/{name}"):
            yield os.path.relpath(file.parent)


def _named_files(run: StoredRun) -> Iterator[str]:
    """Any key may name a checkpoint: `init_from`, or an argument of a teacher or of the user's own model."""
    record = run.record
    configs = [record.get("config", {}), *(stretch["setup"]["config"] for stretch in record.get("history", ()))]
    texts = {value for config in configs for value in flatten(config, lists=True).values() if isinstance(value, str)}
    if sweep := _sweep_of(Path(run.path)):
        with suppress(ConfigError):  # A search may yet draw any of its choices.
            search = SweepDir(sweep).read().get("search")
            texts.update(c for each in (search["space"].values() if search else ()) for c in each.get("choices", ()))
    for start in {record.get("provenance", {}).get("working_dir", ""), ""}:
        paths = (os.path.join(start, os.path.expanduser(text)) for text in texts if "\0" not in text)
        yield from filter(os.path.isfile, paths)
    directory = RunDir(run.path)
    yield from map(str, filter(os.path.islink, [directory.weights, *directory.checkpoints.glob("*")]))


def _origins(run: StoredRun) -> Iterator[tuple[str, int]]:
    """The checkpoints that it was made from."""
    if parent := run.record.get("parent"):
        yield parent["directory"], parent["step"]
    if shared := run.record.get("shared"):
        yield os.path.join(run.path, shared["job"]), shared["step"]
    for weights in run.record.get("average", {}).get("of", ()):
        yield weights["directory"], weights["step"]
