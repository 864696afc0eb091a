"""One run as plain data: what a rank, a sweep's job and a later `resume` start from."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, chdir, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import yaml

from runner.config import secrets
from runner.config.clock import Rung
from runner.config.names import as_stored, read_settings
from runner.config.paths import anchored, anchored_env, enclosing_sweep, inside, inside_scratch
from runner.config.secrets import ENV_SET
from runner.config.settings import Settings
from runner.config.tree import flatten, select, under
from runner.config.verbose import verbose
from runner.errors import ConfigError
from runner.store.provenance.copies import Copy, latest_copy
from runner.store.provenance.importer import importing
from runner.store.provenance.objects import GivenCode
from runner.store.record import RunRecord
from runner.store.redaction import MASK, redacting
from runner.store.run_dir import FORMAT, timestamp

CodeChoice = Literal["current", "stored"]


@dataclass
class RunSpec:
    directory: str
    config: dict[str, Any]  # resolved
    links: dict[str, str]  # the keys that were `${other.key}`, so that a later override reaches them too
    choices: dict[str, str]  # the option of each group
    overrides: list[str]
    command: list[str]
    working_dir: str
    config_dirs: list[str]
    env: dict[str, str] = field(default_factory=dict)
    hydra_files: dict[str, str] = field(default_factory=dict)  # the text of each file of .hydra/
    unused_hydra_keys: list[str] = field(default_factory=list)  # Hydra's settings that runner does not act on
    resume: bool = False  # continue the run in `directory`, if there is one
    resume_overrides: list[str] = field(default_factory=list)
    in_sweep: bool = False
    ranks: int | None = None  # the number of ranks before this resume
    threads: int | None = None  # what `trainer.threads=auto` means for this job of a sweep
    accept_data: bool = False  # go on although the data has changed
    code: CodeChoice | None = None  # the user's code as it is now, or the run's copy; None: the command's default
    from_python: bool = False  # started by the Python API, so errors are raised and not printed
    objects: Mapping[str, object] = field(default_factory=dict)  # given from Python, by the keys that they stand for
    hydra: dict[str, Any] = field(default_factory=dict)  # Hydra's own node, unresolved; format 1 has none
    existing: str | None = None  # the innermost folder of `directory` that was there before a new run
    secrets: dict[str, str] = field(default_factory=dict)  # by key, the reference that is stored for a secret
    given_code: GivenCode = field(default_factory=GivenCode)  # the source code of `objects`
    code_from: str | None = None  # the run whose copy of the code to use, if not this one
    pause_at: int | Rung | None = None  # where its sweep wants this process to save and end
    session: Callable[..., Any] | None = None  # what each rank runs in place of `launch.session.Session`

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
        """The stored copy of the user's code that is to run, or None to run the code as it is now."""
        directory = Path(self.code_from or self.directory)
        if self.code == "stored":
            if copy := latest_copy(directory):
                return copy
            raise ConfigError(f"{self.stored_choice}: {directory} has no copy of its code. Leave that out.")
        sweep = enclosing_sweep(directory) if self.in_sweep and self.code is None else None
        return latest_copy(sweep) if sweep else None

    @property
    def stored_choice(self) -> str:
        return 'code="stored"' if self.from_python else "--stored-code"

    def typed_secrets(self) -> dict[str, str]:
        """By key, the secrets that the user wrote into the config itself."""
        return secrets.typed_in_clear(self._with_env(), self.secrets)

    def secret_values(self) -> dict[str, str]:
        """Each secret, with the text that logs and messages show in its place."""
        names = filter(os.environ.get, secrets.variables(self.secrets.values()))
        shown = {os.environ[name]: secrets.reference_to(name) for name in names}
        return dict.fromkeys(self.typed_secrets().values(), MASK) | shown

    def label(self, overrides: Iterable[str]) -> str:
        """These overrides as one line, with this run's secrets masked."""
        return " ".join(secrets.masked_words(overrides, self.secret_values()))

    def unread_secrets(self) -> list[str]:
        """The keys whose stored references could not be resolved, as when a variable is no longer set."""
        values = flatten(self._with_env(), lists=True) if self.secrets else {}
        unset = {name for name in secrets.variables(self.secrets.values()) if name not in os.environ}
        return [
            key
            for key, reference in self.secrets.items()
            if key in values and (values[key] == reference or unset.intersection(secrets.variables([values[key]])))
        ]

    def require_secrets(self, *parents: str) -> None:
        """Refuse to go on without a secret. If `parents` are given, only the keys under them are needed."""
        for key in self.unread_secrets():
            if not parents or under(key, *parents):
                names = ", ".join(name for name in secrets.variables([self.secrets[key]]) if name not in os.environ)
                fix = f"Set the environment variable {names}." if names else f"Give it again: {key}=..."
                raise ConfigError(f"{key} is a secret, so the run stored only {self.secrets[key]}. {fix}")

    def shown_config(self) -> dict[str, Any]:
        """The config without its secrets, to send to a logger."""
        return secrets.masked(secrets.concealed(self.config, self.secrets))

    def stored_files(self) -> dict[str, str]:
        """`hydra_files` without their secrets, to write into the run's directory."""
        if not (values := self.secret_values()):
            return self.hydra_files
        files = {}
        for name, text in self.hydra_files.items():
            content = yaml.safe_load(text)
            if Path(name).stem == "config":  # In a search this file is resolved, and so has the secrets.
                written = flatten(content, lists=True)
                content = secrets.concealed(
                    content, {k: v for k, v in self.secrets.items() if "${" not in str(written.get(k))}
                )
            elif Path(name).stem == "hydra":
                content = {"hydra": secrets.masked_hydra(content["hydra"], values)}
            else:
                content = secrets.masked_words(content, values)
            files[name] = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
        return files

    def _with_env(self) -> dict[str, Any]:
        return self.config | {ENV_SET: self.env}

    def to_record(self) -> RunRecord:
        values = self.secret_values()
        command = secrets.masked_words(self.command, values)
        return {
            "config": secrets.concealed(self.config, self.secrets),
            "links": self.links,
            "secrets": self.secrets,
            "choices": self.choices,
            "overrides": secrets.masked_words(self.overrides, values),
            "env": secrets.concealed(self.env, self.secrets, ENV_SET),
            "hydra": secrets.masked_hydra(self.hydra, values),
            "provenance": {"command": command, "working_dir": self.working_dir, "config_dirs": self.config_dirs},
        }

    def new_record(self) -> RunRecord:
        """The run.json of a run that has done nothing yet."""
        fresh: RunRecord = {"format": FORMAT, "status": "running", "step": 0, "metrics": {}, "best": None}
        return {**fresh, "error": None, "started": timestamp(), "resumes": [], **self.to_record()}

    @classmethod
    def from_record(cls, directory: str, record: Mapping[str, Any]) -> "RunSpec":
        try:
            stored = {key: record[key] for key in ("links", "choices", "overrides", "env")}
            stored |= {key: record["provenance"][key] for key in ("command", "working_dir", "config_dirs")}
            stored |= {key: record.get(key, {}) for key in ("hydra", "secrets")}
            spec = cls(directory, as_stored(record["config"], record["format"]), resume=True, **stored)
        except KeyError as error:
            raise ConfigError(f"The record of {directory} lacks {error}. Restore it from a copy.") from error
        spec.config, spec.env = (
            secrets.revealed(spec.config, spec.secrets),
            secrets.revealed(spec.env, spec.secrets, ENV_SET),
        )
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
                secrets.environment(env),
                importing(home, self.stored_code()),
                hydra_state(composed),
                verbose(composed.hydra.verbose),
                place,
            ):
                yield
        finally:
            sys.path[:] = path
