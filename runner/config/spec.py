"""One run as plain data: what a rank, a sweep's job and a later `resume` start from."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, chdir, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import yaml

from runner.config.clock import Rung
from runner.config.names import as_stored, read_settings
from runner.config.paths import anchored, anchored_env, inside, inside_scratch
from runner.config.secrets import (
    ENV_SET,
    concealed,
    environment,
    masked,
    masked_hydra,
    masked_words,
    revealed,
    stand_ins,
    typed_in_clear,
    variables,
)
from runner.config.settings import Settings
from runner.config.tree import flatten, select, under
from runner.config.verbose import verbose
from runner.errors import ConfigError
from runner.store.provenance.copies import Copy, latest_copy
from runner.store.provenance.importer import importing
from runner.store.provenance.objects import GivenCode
from runner.store.record import RunRecord
from runner.store.redaction import MASK, redacting
from runner.store.run_dir import FORMAT, SWEEP_FILE, timestamp

CodeChoice = Literal["current", "stored"]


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
    code: CodeChoice | None = None  # which to run; None: what is usual for the command
    from_python: bool = False  # Its errors are raised, not printed.
    objects: Mapping[str, object] = field(default_factory=dict)  # given from Python, by the keys that they stand for
    hydra: dict[str, Any] = field(default_factory=dict)  # Hydra's own node, unresolved; format 1 has none
    existing: str | None = None  # the innermost folder of `directory` that was there before a new run
    secrets: dict[str, str] = field(default_factory=dict)  # what is stored in the place of these keys' values
    given_code: GivenCode = field(default_factory=GivenCode)  # of `objects`
    code_from: str | None = None  # the run whose copy "stored" means, if not this one
    pause_at: int | Rung | None = None  # where its sweep wants this process to save and end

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

    def stored_code(self) -> Copy | None:
        """The copy to run, or None for today's code."""
        directory = Path(self.code_from or self.directory)
        if self.code == "stored":
            if copy := latest_copy(directory):
                return copy
            raise ConfigError(f"{self.stored_choice}: {directory} has no copy of its code. Leave that out.")
        if self.in_sweep and self.code is None:
            sweep = next((parent for parent in directory.parents if (parent / SWEEP_FILE).exists()), None)
            return latest_copy(sweep) if sweep else None
        return None

    @property
    def stored_choice(self) -> str:
        return 'code="stored"' if self.from_python else "--stored-code"

    def typed_secrets(self) -> dict[str, str]:
        """By key, those that were written in clear."""
        return typed_in_clear(self._with_env(), self.secrets)

    def secret_values(self) -> dict[str, str]:
        """Each with what text shows in its place."""
        return dict.fromkeys(self.typed_secrets().values(), MASK) | stand_ins(variables(self.secrets.values()))

    def unread_secrets(self) -> list[str]:
        """The keys whose references could not be read again."""
        values = flatten(self._with_env(), lists=True) if self.secrets else {}
        unset = {name for name in variables(self.secrets.values()) if name not in os.environ}
        return [
            key
            for key, reference in self.secrets.items()
            if key in values and (values[key] == reference or unset.intersection(variables([values[key]])))
        ]

    def require_secrets(self, *parents: str) -> None:
        """Raise unless those under `parents`, or else all, have been read."""
        for key in self.unread_secrets():
            if not parents or under(key, *parents):
                names = ", ".join(name for name in variables([self.secrets[key]]) if name not in os.environ)
                fix = f"Set the environment variable {names}." if names else f"Give it again: {key}=..."
                raise ConfigError(f"{key} is a secret, so the run stored only {self.secrets[key]}. {fix}")

    def shown_config(self) -> dict[str, Any]:
        """For a logger."""
        return masked(concealed(self.config, self.secrets))

    def stored_files(self) -> dict[str, str]:
        """`hydra_files`, as they are written."""
        if not (values := self.secret_values()):
            return self.hydra_files
        files = {}
        for name, text in self.hydra_files.items():
            content = yaml.safe_load(text)
            if Path(name).stem == "config":  # A search's is resolved.
                written = flatten(content, lists=True)
                content = concealed(content, {k: v for k, v in self.secrets.items() if "${" not in str(written.get(k))})
            elif Path(name).stem == "hydra":
                content = {"hydra": masked_hydra(content["hydra"], values)}
            else:
                content = masked_words(content, values)
            files[name] = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
        return files

    def _with_env(self) -> dict[str, Any]:
        return self.config | {ENV_SET: self.env}

    def to_record(self) -> RunRecord:
        values = self.secret_values()
        command = masked_words(self.command, values)
        return {
            "config": concealed(self.config, self.secrets),
            "links": self.links,
            "secrets": self.secrets,
            "choices": self.choices,
            "overrides": masked_words(self.overrides, values),
            "env": concealed(self.env, self.secrets, ENV_SET),
            "hydra": masked_hydra(self.hydra, values),
            "provenance": {"command": command, "working_dir": self.working_dir, "config_dirs": self.config_dirs},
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
                as_stored(record["config"], record["format"]),
                *(record[key] for key in ("links", "choices", "overrides")),
                *(provenance[key] for key in ("command", "working_dir", "config_dirs")),
                env=record["env"],  # type: ignore[misc]
                resume=True,
                hydra=record.get("hydra", {}),
                secrets=record.get("secrets", {}),
            )
        except KeyError as error:
            raise ConfigError(f"The record of {directory} lacks {error}. Restore it from a copy.") from error
        spec.config, spec.env = revealed(spec.config, spec.secrets), revealed(spec.env, spec.secrets, ENV_SET)
        if spec.changes_directory and (spec.secrets or spec.home != spec.working_dir):
            spec.config = anchored(spec.config, spec.home, former=spec.working_dir)
        return spec

    @contextmanager
    def surroundings(self, dry: bool = False, needs: tuple[str, ...] = ()) -> Iterator[None]:
        """Work as the run did when it began: its modules, relative paths, environment and `HydraConfig`.

        The present directory stays on the import path. `dry`: the run's directory must not be made, so under
        `hydra.job.chdir` a temporary one stands in for it. `needs`: the keys whose secrets are used, if not all.
        """
        from runner.config.composition.hydra_state import (  # Reading runs for a report needs no Hydra.
            hydra_state,
            job_config,
        )

        self.require_secrets(*needs)
        unread = self.unread_secrets()
        env = {name: value for name, value in self.env.items() if f"{ENV_SET}.{name}" not in unread}
        home, composed = self.home, job_config(self)
        place: AbstractContextManager[object] = chdir(home)
        if self.changes_directory:
            place = inside_scratch() if dry else inside(self.directory, self.existing)
            env = env | anchored_env(self.config, os.environ | env, home)
        path = list(sys.path)
        sys.path[:0] = dict.fromkeys([home, os.getcwd()])
        try:
            with (
                redacting(self.secret_values()),
                environment(env),
                importing(home, self.stored_code()),
                hydra_state(composed),
                verbose(composed.hydra.verbose),
                place,
            ):
                yield
        finally:
            sys.path[:] = path
