"""Creates a new run from another run's checkpoint, or from its start. It is then resumed like any stopped run."""

import json
import logging
import os
import secrets
import shutil
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import yaml

from runner.checkpoint.best_files import carry_best, carry_shards, file_of
from runner.checkpoint.files import newest_checkpoint, read_checkpoint, write_checkpoint
from runner.config.amend import amend, changes
from runner.config.batches import BATCH_SIZES
from runner.config.history import history_to_store, history_until
from runner.config.names import builtin_value
from runner.config.python_objects import GIVEN
from runner.config.resume import require_stop_ahead, resume_spec
from runner.config.run_identity import is_harmless
from runner.config.secrets import concealed, masked_words
from runner.config.spec import RunSpec
from runner.config.tree import escaped, override_key, under
from runner.engine.validation.monitor import Monitor
from runner.errors import ConfigError
from runner.stats.reporter import rewind_logs
from runner.store.provenance.copies import Copy, latest_copy
from runner.store.record import Parent, RunRecord
from runner.store.run_dir import FORMAT, RunDir, locked, refuse_occupied
from runner.system.files import finite, write_text

log = logging.getLogger(__name__)
_NOT_INHERITED = ("trainer.stop_at", "checkpoint.mirror")
_SIZES = ("loader.batch_size", "loader.ramp")


class Fork:
    """A run's whole state after some step. The run itself is only read, and may still be training."""

    def __init__(self, parent: RunDir, step: int | None) -> None:
        self.parent, self.record = parent, _inheritable(parent.read())
        self.checkpoint = _checkpoint(parent, step)
        self.step: int = self.checkpoint["step"]
        # A branch gets the run's present config, which includes overrides that were given after this step.
        self.later = _later_overrides(self.record, self.step)

    def spec(self, overrides: list[str], directory: str) -> RunSpec:
        """The branch's spec, checked. Nothing is written yet."""
        overrides = [*self._later_sizes(overrides), *overrides]
        spec = self._amended(overrides)
        require_stop_ahead(spec, self.step)
        spec.require_secrets()
        if later := self._inherited(overrides):
            log.warning(
                f"{self.parent.path} was given {' '.join(later)} only after step {self.step}. The branch has that "
                "from its start, and so will not repeat that run's steps exactly."
            )
        if builtin_value(self.parent.read()["config"], "checkpoint.mirror") and not spec.settings.checkpoint.mirror:
            log.info("The branch does not share its parent's mirror. checkpoint.mirror=URL gives it one of its own.")
        written = concealed(escaped(spec.config), spec.links)
        files = {".hydra/config.yaml": written, ".hydra/overrides.yaml": [*spec.overrides, *overrides]}
        return replace(
            spec,
            directory=os.path.abspath(directory),
            overrides=[*spec.overrides, *overrides],
            hydra_files={name: yaml.safe_dump(content, sort_keys=False) for name, content in files.items()},
        )

    def _later_sizes(self, overrides: list[str]) -> list[str]:
        """A ramp that changes the batch size where a later resume of the run did, unless `overrides` set it."""
        sizes = self.record.get("facts", {}).get(BATCH_SIZES, ())
        if len(sizes) < 2 or _sets_sizes(overrides) or not _sets_sizes(self.later):
            return []
        return ["loader.ramp={" + ",".join(f"{step}:{size}" for step, size in sizes) + "}"]

    def _amended(self, overrides: list[str]) -> RunSpec:
        spec = resume_spec(str(self.parent.path), {**self.record, "status": "interrupted"}, overrides, branch=True)
        assert spec
        return spec

    def make(self, spec: RunSpec) -> None:
        run, state = RunDir(spec.directory), self.checkpoint["state"]
        policies = [config["lr_policy"] for config in (self.record["config"], spec.config)]
        if any(policies[0].get(key) != policies[1].get(key) for key in ("_target_", "metric", "mode")):
            state = {name: part for name, part in state.items() if name != "lr_policy"}
        monitor = Monitor("", "")
        if "monitor" in state:
            monitor.load_state_dict(state["monitor"])
        best = file_of(self.parent, monitor.kept_step) if monitor.kept_step else None
        record: RunRecord = {
            **self.record,
            **spec.new_record(),
            "provenance": self.record["provenance"],
            "parent": self._as_parent(spec),
            "history": [  # The branch has one copy of the code.
                {"until": each["until"], "setup": each["setup"] | {"code": None}}
                for each in history_to_store(self.record, self.step)
            ],
            "status": "interrupted",
            "step": self.step,
            "metrics": finite(state["run"]["metrics"]),
            "best": {"value": monitor.kept[0], "step": monitor.kept[1]} if best and monitor.kept else None,
            "stop_reason": None,
            "ended": None,
        }
        with locked(run.path):
            refuse_occupied(run.path, "hydra.run.dir")
            kept = [self.step] if spec.settings.checkpoint.keep_every else []
            content = self.checkpoint | {
                "format": FORMAT,
                "state": state,
                "record": json.dumps(record),
                "for_good": kept,
            }
            if "shards" in content:
                carry_shards(Path(self.checkpoint["folder"]), self.checkpoint["shards"], run)
            write_checkpoint(run.checkpoints / spec.settings.checkpoint.file_name(self.step), content)
            if best:
                carry_best(best, run)
            for target in (run.metrics, run.losses, run.summary):
                if (source := self.parent.path / target.name).exists():
                    shutil.copyfile(source, target)
            rewind_logs(run, self.step)
            self._complete(run, spec, record)

    def stored_code(self) -> Copy | None:
        return latest_copy(self.parent.path)

    def _complete(self, run: RunDir, spec: RunSpec, record: RunRecord) -> None:
        for name, text in spec.stored_files().items():
            write_text(run.path / name, text)
        if code := self.stored_code():
            code.share(run.path)
        run.write(record)  # Last, because a directory with a run.json counts as a run.

    def _as_parent(self, spec: RunSpec) -> Parent:
        own = masked_words(spec.resume_overrides, spec.secret_values())
        return {"directory": str(self.parent.path), "step": self.step, "overrides": [*self._inherited(own), *own]}

    def _inherited(self, overrides: list[str]) -> list[str]:
        has_all_sizes = any(override.startswith("loader.ramp={0:") for override in overrides)
        replaced = [*map(override_key, overrides), *(_SIZES if has_all_sizes else ())]
        return [later for later in self.later if override_key(later) not in replaced]


class Repeat(Fork):
    """A run as it was before its first step. That takes a checkpoint only if its model was an object from Python."""

    def __init__(self, parent: RunDir) -> None:
        self.parent, self.step, record = parent, 0, parent.read()
        first = history_until(record, 1)[0]["setup"]
        self.code_folder = first["code"]
        self.later = _later_overrides(record, 0)
        if (origin := record.get("parent")) and origin["step"]:
            self.later = [o for o in origin["overrides"] if override_key(o) not in _NOT_INHERITED] + self.later
        if record.get("history"):  # Before format 5 only the latest config was kept, and the repeat has that.
            if matters := [each for each in self.later if not is_harmless(override_key(each), record)]:
                log.warning(
                    f"{parent.path} was given {' '.join(matters)} after its start. The repeat has the config of step 0."
                )
            replaced = set(map(override_key, self.later))
            record["choices"] = {group: name for group, name in record["choices"].items() if group not in replaced}
            record["overrides"] = [each for each in record["overrides"] if each not in self.later]
            self.later = []
        record |= {"config": first["config"], "links": first["links"], "secrets": first["secrets"]}
        if "world_size" in record:
            record |= {"world_size": first["world_size"], "threads": first["threads"]}
        self.record, self.is_given = _inheritable(record), GIVEN in first["config"]["model"]
        if self.is_given:
            if not (path := file_of(parent, 0)):
                raise ConfigError(
                    f"--step 0: the first weights of {parent.path} were those of an object given from Python, and are "
                    "no longer stored. Train that model again. checkpoint.spread or checkpoint.keep_every keeps them."
                )
            self.checkpoint = read_checkpoint(path)

    def stored_code(self) -> Copy | None:
        named = self.parent.path / (self.code_folder or "code")
        return Copy(named) if named.is_dir() else super().stored_code()

    def _amended(self, overrides: list[str]) -> RunSpec:
        if self.is_given:
            return super()._amended(overrides)
        stored = RunSpec.from_record(str(self.parent.path), self.record)
        spec = amend(stored, overrides)
        if (stored.choices.get("optimizer") == "muon") != (spec.choices.get("optimizer") == "muon"):
            raise ConfigError("optimizer=muon also sets `updates`, so a repeat cannot switch it. Start a new run.")
        return replace(spec, ranks=self.record.get("world_size"))

    def make(self, spec: RunSpec) -> None:
        if self.is_given:
            return super().make(spec)
        kept = ["code", "world_size", "threads"]
        changed = changes(RunSpec.from_record(spec.directory, self.record), spec)
        if all(is_harmless(key, {}) and not under(key, "data") for key in changed):
            kept += ["facts", "data"]  # So it checks that the data is the same, and makes the same choices.
        record: RunRecord = {
            **cast(RunRecord, {key: value for key, value in self.record.items() if key in kept}),
            **spec.new_record(),
            "parent": self._as_parent(spec),
            "status": "interrupted",
        }
        if "data" in record:
            record["data"] = {**record["data"], "changes": []}
        run = RunDir(spec.directory)
        with locked(run.path):
            refuse_occupied(run.path, "hydra.run.dir")
            self._complete(run, spec, record)


def _inheritable(record: RunRecord) -> RunRecord:
    """A branch stops only where it is told to itself, and has a mirror only if it is given one of its own."""
    for key in _NOT_INHERITED:
        if record["format"] >= 5 and builtin_value(record["config"], key):
            section, name = key.split(".")
            config = record["config"] | {section: record["config"][section] | {name: None}}
            record = {**record, "config": config, "links": {k: v for k, v in record["links"].items() if k != key}}
    return record


def _sets_sizes(overrides: list[str]) -> bool:
    return any(under(override_key(override), *_SIZES) for override in overrides)


def _later_overrides(record: RunRecord, step: int) -> list[str]:
    given = (override for turn in record["resumes"] if turn["step"] > step for override in turn["overrides"])
    return [override for override in given if override_key(override) not in _NOT_INHERITED]


def new_directory(given: str | None, key: str, parent: RunDir) -> Path:
    """The branch's directory. It must be empty or absent, so that it can be removed if the branch is refused."""
    path = Path(given or f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S}-{secrets.token_hex(3)}").expanduser().absolute()
    refuse_occupied(path, key)
    if path.resolve().is_relative_to(parent.path.resolve()):
        raise ConfigError(f"{key}: {path} is inside the run that it branches from. Choose another directory.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ConfigError(f"{key}: {path} is not an empty directory. Choose another.")
    return path


def _checkpoint(run: RunDir, step: int | None) -> dict[str, Any]:
    if step is None and run.cleaned.exists():
        step = run.read()["step"]  # An older checkpoint that was kept must not pass for the last.
    if step is None:
        if (content := newest_checkpoint(run)[0]) is None:
            raise ConfigError(f"{run.path} has no checkpoint to branch from.")
        return content
    if path := file_of(run, step):
        return read_checkpoint(path)
    best = run.read()["best"]
    kept = sorted({own for own, _ in run.checkpoint_files()} | ({best["step"]} if best else set()))
    raise ConfigError(
        f"--step: {run.path} has no checkpoint after {step} steps. It has: {', '.join(map(str, kept)) or 'none'}."
        f"{run.cleaning_note()}\n"
        "checkpoint.keep_every or checkpoint.spread keeps more of them. --step 0 repeats a run without one."
    )
