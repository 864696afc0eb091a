"""Taking steps of a stored run again, in a scratch directory, with the config and code that each step had."""

import copy
import logging
import os
import pickle
import shutil
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from runner.audit.session import RESULT, Job, Leg, RerunSession, Watcher
from runner.checkpoint.best_files import carry_shards, duplicate, saved_steps
from runner.checkpoint.shards.folders import folder_of, index_of
from runner.config.amend import amend
from runner.config.history import history_until
from runner.config.names import builtin_value, is_own
from runner.config.python_objects import GIVEN, name_of
from runner.config.spec import RunSpec
from runner.config.tree import ABSENT, override_key, put, select, under
from runner.errors import ConfigError, RunError
from runner.launch.outcome import Outcome
from runner.launch.start import launch
from runner.store.losses import read_losses
from runner.store.provenance.copies import latest_copy
from runner.store.record import Setup
from runner.store.run_dir import RunDir, is_locked
from runner.system.processes import under_torchrun

log = logging.getLogger(__name__)
# What a rerun may change: where and how it runs, where the data is now, and the callbacks.
_FREE: tuple[str, ...] = ("callbacks", "launcher.nproc", "loader.num_workers", "trainer.device", "trainer.threads")
_FREE += ("data", "init_from", "frozen")
_ALONE = {"launcher.nnodes": 1, "launcher.rdzv_endpoint": None, "launcher.max_restarts": 0, "trainer.profile": False}
_ALONE |= {"trainer.max_minutes": None, "trainer.stop_at": None, "checkpoint.every_minutes": None}
_MOST_BYTES_COPIED = 2**20


def on_one_machine(config: dict[str, Any], ranks: int) -> None:
    """Change `config` so that no other machine, limit or timer has a say in the steps."""
    for key, value in (_ALONE | {"launcher.nproc": ranks}).items():
        if select(config, key) is not ABSENT and not is_own(config, key):
            put(config, key, value)


def raise_unless_done(outcome: Outcome, failed: str) -> None:
    """`failed` begins the message for a failure in a step."""
    if outcome.code == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if outcome.code > 128:
        raise SystemExit(outcome.code)
    if outcome.code == 2:
        raise ConfigError(outcome.message) from outcome.cause
    if outcome.code:
        raise RunError(f"{failed} {outcome.message}") from outcome.cause


@dataclass
class Reran:
    losses: dict[int, float] = field(default_factory=dict)
    logged: list[dict[str, float]] = field(default_factory=list)  # the rows from `run.log` and validation
    results: list[Any] = field(default_factory=list)  # of the watcher: one for each setup that the steps had
    checkpoint: Path | None = None  # after the last step, if one was asked for and the weights were finite
    directory: Path = Path()  # what callbacks knew as `run.directory` at the end


class Past:
    """A stored run, which is only read. It may still be training."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        overrides: Sequence[str] = (),
        objects: Mapping[str, object] | None = None,
    ) -> None:
        if under_torchrun():
            raise ConfigError("This command starts its own processes. Run it without torchrun.")
        self.run, self.overrides, self.objects = RunDir(Path(directory)), list(overrides), dict(objects or {})
        self.run.require_steps("steps to take again")
        self.record = self.run.read()
        if "total_steps" not in self.record:
            raise ConfigError(f"{self.run.path} has taken no step yet.")
        for key in map(override_key, overrides):
            if not under(key, *_FREE, *self.record.get("secrets", ())):
                raise ConfigError(f"{key} would change the run. To try that, use runner branch.")
        self.losses = read_losses(self.run.losses)
        logged = (row["iter"] + 1 for row in self.run.rows())
        self.steps = max(self.record["step"], max(self.losses, default=-1) + 1, *logged)  # that it has taken
        self.checkpoints = {step: path for step, path in saved_steps(self.run).items() if step <= self.steps}
        self._said: set[str] = set()

    @property
    def starts(self) -> list[int]:
        """The steps that a rerun can begin at."""
        return sorted({*self.checkpoints, *([] if GIVEN in self.record["config"]["model"] else [0])})

    def start_for(self, step: int) -> int:
        if not (possible := [start for start in self.starts if start <= step]):
            raise ConfigError(
                f"{self.run.path} has no checkpoint from before step {step}, and its first weights were those of an "
                "object given from Python. checkpoint.spread or checkpoint.keep_every keeps earlier checkpoints."
            )
        return possible[-1]

    def legs(self, start: int, stop: int) -> list[tuple[int, int, Setup]]:
        """The steps from `start` to before `stop`, cut where a resume or a branch has changed the setup."""
        legs: list[tuple[int, int, Setup]] = []
        for stretch in history_until(self.record, stop):
            if stretch["until"] > start:
                first, setup = legs[-1][1] if legs else start, self._alone(stretch["setup"])
                if legs and legs[-1][2] == setup:
                    first = legs.pop()[0]
                legs.append((first, stretch["until"], setup))
        return legs

    @contextmanager
    def rerun(self, start: int, stop: int, watcher: Watcher | None = None, saves: bool = False) -> Iterator[Reran]:
        """Take the steps from `start`, one of `starts`, to before `stop`. The files in the result last for the block.

        Raises ConfigError if the run cannot be set up here, and RunError if a step fails.
        """
        self._warn_of_unknown_history(start)
        with TemporaryDirectory(prefix="runner-") as scratch:
            found, legs = Reran(checkpoint=self.checkpoints.get(start)), self.legs(start, stop)
            for first, end, setup in legs:
                folder = RunDir(Path(scratch, str(first)))
                self._furnish(folder, setup, first, found.checkpoint)
                job = Job(first, end, watcher, saves or end < stop, self.new_callbacks, self._said)
                leg = self._launch(replace(self._spec(folder), session=partial(RerunSession, job=job)), folder)
                self._said |= leg.said
                found.losses |= leg.losses
                found.logged += leg.logged
                found.results.append(leg.result)
                found.directory = folder.path
                found.checkpoint = next((path for step, path in folder.checkpoint_files() if step == end), None)
                if found.checkpoint is None:
                    break
            yield found

    def _alone(self, setup: Setup) -> Setup:
        """Without what only steers processes and logs. One machine takes the place of several."""
        config = copy.deepcopy(setup["config"])
        on_one_machine(config, 1 if builtin_value(config, "trainer.slices") else setup["world_size"])
        # What new callbacks log may be pictures. No service must get these steps twice.
        if not (self.new_callbacks and config["logger"].get("_target_") == "runner.stats.tensorboard.TensorBoard"):
            config["logger"] = {"_target_": None}
        links = {key: link for key, link in setup["links"].items() if not under(key, "logger", "launcher", *_ALONE)}
        secrets = {key: reference for key, reference in setup["secrets"].items() if not under(key, "logger")}
        return {**setup, "config": config, "links": links, "secrets": secrets}

    @property
    def new_callbacks(self) -> list[str]:
        keys = (key.split(".") for key in (*map(override_key, self.overrides), *self.objects))
        names = (key[1] for key in keys if key[0] == "callbacks" and len(key) > 1)
        return [name for name in dict.fromkeys(names) if not self.record["config"]["callbacks"].get(name)]

    def _furnish(self, folder: RunDir, setup: Setup, step: int, checkpoint: Path | None) -> None:
        """Make `folder` a run that has stopped after `step` updates."""
        folder.checkpoints.mkdir(parents=True)
        own = {folder.record_file, folder.log, folder.metrics, folder.losses, folder.weights}
        for path in self.run.path.glob("[!.]*"):  # Callbacks may read what they have written.
            with suppress(OSError):
                if folder.path / path.name not in own and path.is_file() and path.stat().st_size < _MOST_BYTES_COPIED:
                    shutil.copyfile(path, folder.path / path.name)
        if code := latest_copy(self.run.path):
            named = self.run.path / (setup["code"] or "code")
            (folder.path / "code").symlink_to(named if named.is_dir() else code.path)
        if checkpoint:
            target = folder.checkpoints / f"model_iter_{step}.pt"
            if is_locked(self.run.path):  # The run may delete the file at any moment.
                self._hold(checkpoint, target, folder)
            else:
                target.symlink_to(checkpoint)
        parts = {key: value for key, value in setup.items() if key != "code"}
        folder.write(self.record | parts | {"status": "interrupted", "step": step})  # type: ignore[arg-type]

    def _hold(self, checkpoint: Path, target: Path, folder: RunDir) -> None:
        if not checkpoint.exists():
            raise ConfigError(f"{checkpoint} has just been deleted, because the run saved newer ones. Try again.")
        duplicate(checkpoint, target)
        if index := index_of(target):
            carry_shards(folder_of(checkpoint, index), index, folder)

    def _spec(self, folder: RunDir) -> RunSpec:
        spec = amend(RunSpec.from_record(str(folder.path), folder.read()), self.overrides)
        for key, given in self.objects.items():
            if under(key, "callbacks"):
                put(spec.config, key, {GIVEN: name_of(given)})
        # Given objects were made by the present code, so they cannot be mixed with the stored one.
        is_stored = not self.objects and latest_copy(folder.path)
        return replace(
            spec,
            resume_overrides=[],
            code="stored" if is_stored else "current",
            objects=self.objects,
            accept_data=True,
            from_python=True,
        )

    def _launch(self, spec: RunSpec, folder: RunDir) -> Leg:
        outcome = launch(spec, guest=True)
        outcome = replace(outcome, message=outcome.message.replace(str(folder.path), str(self.run.path)))
        raise_unless_done(outcome, f"{self.run.path} failed as its steps were taken again.")
        return pickle.loads((folder.path / RESULT).read_bytes())

    def _warn_of_unknown_history(self, start: int) -> None:
        known = {stretch["until"] for stretch in self.record.get("history", ())}
        turns = [(turn["step"], turn["overrides"]) for turn in self.record["resumes"]]
        turns += [(parent["step"], parent["overrides"])] if (parent := self.record.get("parent")) else []
        for step, overrides in turns:
            message = (
                f"{self.run.path} was given {' '.join(overrides)} after {step} steps, by a release that kept no "
                "earlier config. The steps before that may not repeat."
            )
            if overrides and step > start and not known and message not in self._said:
                self._said.add(message)
                log.warning(message)
