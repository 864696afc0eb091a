"""Finding stored runs, and the settings in which they differ."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.config.names import with_defaults
from runner.config.tree import flatten, override_key, under
from runner.errors import ConfigError
from runner.run_dir import SWEEP_FILE, RunDir, is_locked, read_record
from runner.sweep_record import StoredSweep


@dataclass
class StoredRun:
    path: str
    record: Mapping[str, Any]  # a `RunRecord`, or what stands in for one that is absent or does not read

    @cached_property
    def status(self) -> str:
        status = self.record["status"]
        return "killed" if status == "running" and not is_locked(Path(self.path)) else status

    @property
    def cause(self) -> str:
        """The line of the error that says what happened."""
        lines = (self.record.get("error") or "").splitlines()
        if not any("Traceback (most recent call last)" in line for line in lines):
            return lines[0] if lines else ""
        last_frame = max(index for index, line in enumerate(lines) if line.startswith('  File "') or index == 0)
        return next((line for line in lines[last_frame + 1 :] if not line.startswith(" ")), lines[-1])

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The config by dotted keys, without what only repeats another key or cannot affect a result."""
        flat = flatten(with_defaults(self.record["config"])) if "config" in self.record else {}
        links = self.record.get("links", {})
        return {k: v for k, v in flat.items() if k not in links and k != "seed" and not k.startswith("sweep.")}

    @property
    def choices(self) -> dict[str, str]:
        return self.record.get("choices", {})

    def series(self) -> Iterator[dict[str, Any]]:
        return RunDir(self.path).rows()


def find_runs(directories: Iterable[str | Path]) -> list[StoredRun]:
    """Every run in or under the directories, and the jobs of sweeps that have not started."""
    found: dict[str, StoredRun] = {}
    for directory in directories:
        if not os.path.isdir(directory):
            raise ConfigError(f"{directory} is not a directory. Name runs, sweeps, or folders of them.")
        runs = list(_walk(os.path.normpath(directory)))
        if not runs:
            raise ConfigError(f"{directory} holds no run: there is no run.json in or under it.")
        for run in runs:
            found.setdefault(os.path.realpath(run.path), run)
    return list(found.values())


def _walk(top: str) -> Iterator[StoredRun]:
    for folder, children, files in os.walk(top):
        children[:] = sorted((name for name in children if not name.startswith(".")), key=_natural)
        if "run.json" in files:
            children.clear()
            try:
                yield StoredRun(folder, read_record(Path(folder, "run.json")))
            except ConfigError as error:
                yield StoredRun(folder, {"status": "unreadable", "error": str(error)})
        elif SWEEP_FILE in files:
            for path, record in StoredSweep(Path(folder)).unstarted():
                yield StoredRun(os.path.join(folder, path), record | {"status": "not started"})


def _natural(name: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def differences(runs: list[StoredRun]) -> list[dict[str, Any]]:
    """For each run, its values of the keys that tell the runs apart.

    A group with different options counts once (`optimizer`), not by every key in which the options differ.
    """
    known = [run for run in runs if "config" in run.record]
    groups = _varying([run.choices for run in known])
    typed = {override_key(override) for run in known for override in run.record["overrides"]}
    alike: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for run in known:
        alike.setdefault(tuple(run.choices.get(group) for group in groups), []).append(run.settings)
    unexplained = {key for settings in alike.values() for key in _varying(settings)}

    def matters(key: str) -> bool:
        by_option = "experiment" in groups or under(key, *groups)
        return key in unexplained or key in typed or not by_option

    keys = [key for key in _varying([run.settings for run in known]) if matters(key)]
    return [{g: run.choices.get(g) for g in groups} | {k: run.settings.get(k) for k in keys} for run in runs]


def _varying(maps: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for entry in maps for key in entry)
    return [key for key in keys if any(entry.get(key) != maps[0].get(key) for entry in maps)]


def identity(config: dict[str, Any]) -> str:
    """Equal for equal settings, with 1 and 1.0 as one."""
    return json.dumps([float(v) if type(v) is int and abs(v) < 2**53 else v for v in config.values()])
