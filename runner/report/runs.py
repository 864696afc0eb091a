"""Finding stored runs, and the settings in which they differ."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.config import run_identity
from runner.config.names import builtin_value, is_own, with_defaults
from runner.config.options import comparable
from runner.config.secrets import masked
from runner.config.tree import flatten, override_key, select, under
from runner.errors import ConfigError
from runner.store.record import AveragedWeights
from runner.store.run_dir import SWEEP_FILE, RunDir, is_locked, read_record, refuse_mirror
from runner.store.sweep_record import StoredSweep
from runner.store.tags import Tags, read_tags


@dataclass
class StoredRun:
    path: str
    record: Mapping[str, Any]  # a `RunRecord`, or what stands in for one that is absent or does not read

    @cached_property
    def status(self) -> str:
        status = self.record["status"]
        return "killed" if status == "running" and not is_locked(Path(self.path)) else status

    @cached_property
    def _tags(self) -> Tags:
        try:
            return read_tags(self.path)
        except ConfigError as error:  # A damaged label must not cost a sweep its table.
            return Tags(note=str(error))

    @property
    def tags(self) -> tuple[str, ...]:
        return self._tags.names

    @property
    def note(self) -> str:
        return self._tags.note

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
        config = self.record.get("config")
        flat = {} if config is None else comparable(flatten(with_defaults(masked(config), as_if_new=True)))
        nodes = [*self.record.get("links", {}), *self.over]  # Either may be a whole node.
        left_out = {*nodes, "data.score_test"}
        is_builtin = self.record.get("format", 1) > 4 and not is_own(config or {}, "trainer.stop_at")
        if is_builtin or flat.get("trainer.stop_at") is None:
            left_out.add("trainer.stop_at")
        if flat.get("data.fold") is None:
            left_out.add("data.fold")
        within = tuple(f"{key}." for key in ("sweep", *nodes))
        return {k: v for k, v in flat.items() if k not in left_out and not k.startswith(within)}

    @cached_property
    def over(self) -> list[str]:
        """The keys of `sweep.over`, in which the repeats of this run's setting differ."""
        keys = builtin_value(self.record.get("config", {}) if self.record.get("format", 1) > 2 else {}, "sweep.over")
        return [key for key in keys if key != "data.fold" or self.fold is not None]

    @cached_property
    def repeat(self) -> dict[str, Any]:
        """Which repeat of its setting this is: its values of those keys."""
        config = self.record.get("config", {})
        return {key: self.choices.get(key) or select(config, key, None) for key in sorted(self.over)}

    @property
    def choices(self) -> dict[str, str]:
        return self.record.get("choices", {})

    @property
    def seed(self) -> int | None:
        return self.record.get("config", {}).get("seed")

    @property
    def fold(self) -> int | None:
        """None too where data.fold is the user's own key, as it is in every run of format 1."""
        return builtin_value(self.record.get("config", {}), "data.fold") if self.record.get("format", 1) > 1 else None

    @property
    def is_derived(self) -> bool:
        """Whether it is a branch, or was started from another run's .hydra folder."""
        command = self.record.get("provenance", {}).get("command", ())
        return bool(self.record.get("parent")) or (not self.choices and any(Path(w).name == ".hydra" for w in command))

    def is_copy_of(self, other: "StoredRun") -> bool:
        """Of two runs of one setting, seed and fold. The logged times tell a copy from a second run."""
        if self.is_derived:
            return self.record.get("metrics") == other.record.get("metrics")
        return self.record == other.record and list(self.series()) == list(other.series())

    def series(self) -> Iterator[dict[str, Any]]:
        return RunDir(self.path).rows()


def find_runs(directories: Iterable[str | Path], may_be_empty: bool = False) -> list[StoredRun]:
    """Every run in or under the directories, and the jobs of sweeps that have not started or are deleted."""
    found: dict[str, StoredRun] = {}
    for directory in directories:
        runs = list(_walk(directory))
        if not (runs or may_be_empty):
            raise ConfigError(f"{directory} holds no run: there is no run.json in or under it.")
        for run in runs:
            found.setdefault(os.path.realpath(run.path), run)
    return list(found.values())


def _walk(directory: str | Path) -> Iterator[StoredRun]:
    for folder, children, files in folders_under(directory):
        if "run.json" in files:
            children.clear()
            try:
                yield StoredRun(folder, read_record(Path(folder, "run.json")))
            except ConfigError as error:
                yield StoredRun(folder, {"status": "unreadable", "error": str(error)})
        elif SWEEP_FILE in files:
            sweep = StoredSweep(Path(folder))
            for path, record in sweep.unstarted():
                status = "deleted" if sweep.is_deleted(path) else "not started"
                yield StoredRun(os.path.join(folder, path), record | {"status": status})


def folders_under(directory: str | Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """`os.walk`, without hidden folders, and with job 2 before job 10."""
    if not os.path.isdir(directory):
        refuse_mirror(directory)
        raise ConfigError(f"{directory} is not a directory. Name runs, sweeps, or folders of them.")
    for folder, children, files in os.walk(os.path.normpath(directory)):
        children[:] = sorted((name for name in children if not name.startswith(".")), key=_natural)
        yield folder, children, files


def _natural(name: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def differences(runs: list[StoredRun]) -> list[dict[str, Any]]:
    """For each run, its values of the keys that tell the runs apart.

    A group with different options counts once (`optimizer`), not by every key in which the options differ.
    """
    known = [run for run in runs if "config" in run.record]
    known.sort(key=lambda run: (sorted(run.choices.items()), list(run.settings)))  # for one order of the columns
    harmless = {key for run in known for key in run_identity.harmless_changes(run.record)}
    choices = {run.path: _options(run, known) for run in runs}
    groups = [group for group in _varying([choices[run.path] for run in known]) if group not in harmless]
    typed = {override_key(override) for run in known for override in run.record["overrides"]}
    alike: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for run in known:
        alike.setdefault(tuple(choices[run.path].get(group) for group in groups), []).append(run.settings)
    unexplained = {key for settings in alike.values() for key in _varying(settings)}

    def matters(key: str) -> bool:
        by_option = "experiment" in groups or under(key, *groups)
        return key in unexplained or key in typed or not by_option

    keys = [key for key in _varying([run.settings for run in known]) if matters(key) and not under(key, *harmless)]
    options = [{g: None if g in run.over else choices[run.path].get(g) for g in groups} for run in runs]
    shown = [g for g in groups if not all(g in run.over for run in known)]
    configs = [
        {g: chosen[g] for g in shown} | {k: run.settings.get(k) for k in keys}
        for run, chosen in zip(runs, options, strict=True)
    ]
    _add_origins(runs, configs)
    return configs


def _options(run: StoredRun, known: list[StoredRun]) -> dict[str, str]:
    """The option of each group. Where the run does not say, it is that of the nearest run with the same `_target_`s.

    A run that was started from a whole config, such as a .hydra/config.yaml, names no option. A repeat
    from step 0 may lack those that a resume of its parent has replaced.
    """

    def targets(of: StoredRun, group: str) -> dict[str, Any]:
        return {key: value for key, value in of.settings.items() if under(key, group) and key.endswith("_target_")}

    found = dict(run.choices)
    if run.settings and (not found or run.record.get("parent", {}).get("step") == 0):
        others = [other for other in known if other.choices and other is not run]
        others.sort(key=lambda other: len(_varying([other.settings, run.settings])))
        for group in dict.fromkeys(group for other in others for group in other.choices if group not in found):
            alike = (other for other in others if targets(other, group) == targets(run, group))
            if option := next((other.choices.get(group) for other in alike), None):
                found[group] = option
    return found


def _add_origins(runs: list[StoredRun], configs: list[dict[str, Any]]) -> None:
    """A column for each thing beside the config in which runs differ."""
    settings = list(map(identity, configs))
    repeats = [{key: value for key, value in run.repeat.items() if key != "data.fold"} for run in runs]
    data_settings = [
        identity({k: v for k, v in (config | repeat).items() if under(k, "data", "experiment")})
        for config, repeat in zip(configs, repeats, strict=True)
    ]
    columns = {}
    if any(histories := [run_identity.history(run.record) for run in runs]):
        columns["changed on the way"] = histories
    if any(averaged := [run.record.get("average", {}).get("of") for run in runs]):
        columns["average of"] = [of and _averaged(of) for of in averaged]
    codes, data = ([find(run.record) for run in runs] for find in (run_identity.code, run_identity.data))
    if len(set(codes) - {None}) > 1:
        columns["code hash"] = _filled(codes, settings)
    if any(len(found) > 1 for found in _known_by(data, data_settings).values()):
        columns["data fingerprint"] = _filled(data, settings)
    for name, values in columns.items():
        for config, value in zip(configs, values, strict=True):
            config[name] = value


def _averaged(weights: list[AveragedWeights]) -> str:
    steps: dict[str, list[str]] = {}
    for each in weights:
        steps.setdefault(each["directory"], []).append(str(each["step"]))
    root = os.path.commonpath([os.path.dirname(directory) for directory in steps])
    return " ".join(f"{os.path.relpath(directory, root)}@{','.join(own)}" for directory, own in steps.items())


def _known_by(values: list[str | None], groups: list[str]) -> dict[str, set[str]]:
    known: dict[str, set[str]] = {group: set() for group in groups}
    for value, group in zip(values, groups, strict=True):
        known[group].update(filter(None, [value]))
    return known


def _filled(values: list[str | None], groups: list[str]) -> list[str | None]:
    """Fill in each unknown value (as of a job that has not started) where all others of its group agree."""
    agreed = {group: min(found) for group, found in _known_by(values, groups).items() if len(found) == 1}
    return [value or agreed.get(group) for value, group in zip(values, groups, strict=True)]


def _varying(maps: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for entry in maps for key in entry)
    return [key for key in keys if any(entry.get(key) != maps[0].get(key) for entry in maps)]


def identity(config: dict[str, Any]) -> str:
    """Equal for equal settings, with 1 and 1.0 as one."""
    return json.dumps([float(v) if type(v) is int and abs(v) < 2**53 else v for v in config.values()])
