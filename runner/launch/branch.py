"""Creates a new run from another run's checkpoint. From then on it is resumed like any stopped run."""

import json
import logging
import os
import secrets
import shutil
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from runner.checkpoint.best_files import carry_best, carry_shards, file_of
from runner.checkpoint.files import newest_checkpoint, read_checkpoint, write_checkpoint
from runner.config.resume import resume_spec
from runner.config.secrets import masked_words
from runner.config.spec import RunSpec
from runner.config.tree import escaped, override_key
from runner.engine.validation.monitor import Monitor
from runner.errors import ConfigError
from runner.stats.reporter import rewind_logs
from runner.store.history import history_until
from runner.store.provenance.copies import latest_copy
from runner.store.record import RunRecord
from runner.store.run_dir import FORMAT, RunDir, locked, refuse_occupied
from runner.system.files import finite, write_text

log = logging.getLogger(__name__)


class Fork:
    """A run's whole state after some step. The run itself is only read, and may still be training."""

    def __init__(self, parent: RunDir, step: int | None) -> None:
        self.parent, self.record = parent, parent.read()
        self.checkpoint = _checkpoint(parent, step)
        self.step: int = self.checkpoint["step"]
        # A branch gets the run's present config, which includes overrides that were given after this step.
        self.later = [o for turn in self.record["resumes"] if turn["step"] > self.step for o in turn["overrides"]]

    def spec(self, overrides: list[str], directory: str) -> RunSpec:
        """The branch's spec, checked. Nothing is written yet."""
        unfinished: RunRecord = {**self.record, "status": "interrupted"}
        spec = resume_spec(str(self.parent.path), unfinished, overrides, branch=True)
        assert spec
        spec.require_secrets()
        if later := self._inherited(overrides):
            log.warning(
                f"{self.parent.path} was given {' '.join(later)} only after step {self.step}. The branch has that "
                "from its start, and so will not repeat that run's steps exactly."
            )
        files = {".hydra/config.yaml": escaped(spec.config), ".hydra/overrides.yaml": [*spec.overrides, *overrides]}
        return replace(
            spec,
            directory=os.path.abspath(directory),
            overrides=[*spec.overrides, *overrides],
            hydra_files={name: yaml.safe_dump(content, sort_keys=False) for name, content in files.items()},
        )

    def make(self, spec: RunSpec) -> None:
        run, state = RunDir(spec.directory), self.checkpoint["state"]
        policies = [config["lr_policy"] for config in (self.record["config"], spec.config)]
        if any(policies[0].get(key) != policies[1].get(key) for key in ("_target_", "metric", "mode")):
            state = {name: part for name, part in state.items() if name != "lr_policy"}
        monitor = Monitor("", "")
        if "monitor" in state:
            monitor.load_state_dict(state["monitor"])
        best = file_of(self.parent, monitor.kept_step) if monitor.kept_step else None
        own = masked_words(spec.resume_overrides, spec.secret_values())
        record: RunRecord = {
            **self.record,
            **spec.new_record(),
            "provenance": self.record["provenance"],
            "parent": {
                "directory": str(self.parent.path),
                "step": self.step,
                "overrides": [*self._inherited(own), *own],
            },
            "history": [  # The branch has one copy of the code.
                {"until": each["until"], "setup": each["setup"] | {"code": None}}
                for each in history_until(self.record, self.step)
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
            for name, text in spec.stored_files().items():
                write_text(run.path / name, text)
            if code := latest_copy(self.parent.path):
                code.share(run.path)
            run.write(record)  # Last, because a directory with a run.json counts as a run.

    def _inherited(self, overrides: list[str]) -> list[str]:
        return [later for later in self.later if override_key(later) not in map(override_key, overrides)]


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
    if step is None:
        if (content := newest_checkpoint(run)[0]) is None:
            raise ConfigError(f"{run.path} has no checkpoint to branch from.")
        return content
    if path := file_of(run, step):
        return read_checkpoint(path)
    best = run.read()["best"]
    kept = sorted({own for own, _ in run.checkpoint_files()} | ({best["step"]} if best else set()))
    raise ConfigError(
        f"--step: {run.path} has no checkpoint after {step} steps. It has: {', '.join(map(str, kept)) or 'none'}.\n"
        "checkpoint.keep_every keeps more of them."
    )
