"""One run as plain data: what a rank, a sweep's job and a later `resume` start from."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, chdir, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from runner.config.names import NAMES, marked
from runner.config.paths import anchored, anchored_env, inside, inside_scratch
from runner.config.settings import Settings, read_settings
from runner.config.tree import select
from runner.config.verbose import verbose
from runner.errors import ConfigError
from runner.record import RunRecord
from runner.run_dir import FORMAT, timestamp


@dataclass
class RunSpec:
    directory: str
    config: dict[str, Any]  # resolved
    links: dict[str, str]  # the keys that were `${other.key}`, so that a later override reaches them too
    choices: dict[str, str]
    overrides: list[str]
    command: list[str]
    working_dir: str
    config_dirs: list[str]
    env: dict[str, str] = field(default_factory=dict)
    hydra_files: dict[str, str] = field(default_factory=dict)
    unused_hydra_keys: list[str] = field(default_factory=list)  # those that are set, and that we do not act on
    resume: bool = False  # continue the run in `directory`, if there is one
    resume_overrides: list[str] = field(default_factory=list)
    in_sweep: bool = False
    ranks: int | None = None  # how many the run had before
    threads: int | None = None  # what `trainer.threads=auto` means for this job of a sweep
    accept_data: bool = False  # go on although the data has changed
    code: Literal["current", "stored"] | None = None  # which to run; None: what is usual for the command
    from_python: bool = False  # Its errors are raised, not printed.
    objects: Mapping[str, object] = field(default_factory=dict)  # given from Python, by the keys that they stand for
    hydra: dict[str, Any] = field(default_factory=dict)  # Hydra's own node, unresolved; format 1 has none
    existing: str | None = None  # the innermost folder of `directory` that was there before a new run

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.config)

    @property
    def home(self) -> str:
        """Where the run began. The present directory stands in for one that is gone."""
        return self.working_dir if os.path.isdir(self.working_dir) else os.getcwd()

    @property
    def changes_directory(self) -> bool:
        return bool(select(self.hydra, "job.chdir", False))

    def to_record(self) -> RunRecord:
        return {
            "config": self.config,
            "links": self.links,
            "choices": self.choices,
            "overrides": self.overrides,
            "env": self.env,
            "hydra": self.hydra,
            "provenance": {"command": self.command, "working_dir": self.working_dir, "config_dirs": self.config_dirs},
        }

    def new_record(self) -> RunRecord:
        """The run.json of a run that has done nothing yet."""
        fresh: RunRecord = {"format": FORMAT, "status": "running", "step": 0, "metrics": {}, "best": None}
        return {**fresh, "error": None, "started": timestamp(), "resumes": [], **self.to_record()}

    @classmethod
    def from_record(cls, directory: str, record: Mapping[str, Any]) -> "RunSpec":
        try:
            provenance = record["provenance"]
            spec = cls(
                directory,
                marked(record["config"], NAMES) if record["format"] == 1 else record["config"],
                *(record[key] for key in ("links", "choices", "overrides")),
                *(provenance[key] for key in ("command", "working_dir", "config_dirs")),
                env=record["env"],  # type: ignore[misc]
                resume=True,
                hydra=record.get("hydra", {}),
            )
        except KeyError as error:
            raise ConfigError(f"The record of {directory} lacks {error}. Restore it from a copy.") from error
        if spec.changes_directory and spec.home != spec.working_dir:
            spec.config = anchored(spec.config, spec.home, former=spec.working_dir)
        return spec

    @contextmanager
    def surroundings(self, dry: bool = False) -> Iterator[None]:
        """Work as the run did when it began: its modules, relative paths, environment and `HydraConfig`.

        The present directory stays on the import path. `dry`: the run's directory must not be made, so under
        `hydra.job.chdir` a temporary one stands in for it.
        """
        from runner.config.hydra_state import hydra_state, job_config  # Reading runs for a report needs no Hydra.

        home, env, composed = self.home, self.env, job_config(self)
        place: AbstractContextManager[object] = chdir(home)
        if self.changes_directory:
            place = inside_scratch() if dry else inside(self.directory, self.existing)
            env = env | anchored_env(self.config, os.environ | env, home)
        path, saved = list(sys.path), {name: os.environ.get(name) for name in env}
        sys.path[:0] = dict.fromkeys([home, os.getcwd()])
        os.environ.update(env)
        try:
            with hydra_state(composed), verbose(composed.hydra.verbose), place:
                yield
        finally:
            sys.path[:] = path
            for name, value in saved.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
