"""From overrides to a `RunSpec`, through Hydra."""

import copy
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from runner.config.explain import explain
from runner.config.loader import Loader
from runner.config.settings import read_settings
from runner.config.sources import CONF
from runner.config.spec import RunSpec
from runner.config.tree import flatten, override_key
from runner.errors import ConfigError

# Maps whose entries users name themselves, so that a new one needs no "+".
_OPEN_MAPS = ("freezer.rules.", "lr_multiplier.rules.", "callbacks.", "data.transforms.")


class Composer:
    """Hydra, with this project's config and the user's on its search path."""

    def __init__(self, hydra: Hydra, name: str) -> None:
        self.hydra = hydra
        self.name = name

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        with self.explained(overrides):
            return self.hydra.compose_config(self.name, opened(overrides), mode)

    @contextmanager
    def explained(self, overrides: Sequence[str]) -> Iterator[None]:
        """Turn Hydra's errors into ones that name the nearest valid key or option."""
        try:
            yield
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
            raise ConfigError(explain(error, self.hydra, self.name, overrides)) from error


@contextmanager
def composer(config_dirs: Sequence[str] = (), path: str | None = None, name: str | None = None) -> Iterator[Composer]:
    version.setbase("1.3")
    OmegaConf.register_new_resolver("short_id", lambda: secrets.token_hex(3), replace=True, use_cache=True)
    search_path = create_config_search_path(os.path.abspath(path or CONF))
    if path:
        search_path.prepend("runner", f"file://{CONF}", SearchPathQuery(provider="schema"))
    for directory in map(os.path.abspath, config_dirs):
        if not os.path.isdir(directory):
            raise ConfigError(f"--config-dir: {directory} is not a directory.")
        search_path.prepend("command-line", f"file://{directory}", SearchPathQuery(provider="schema"))
    GlobalHydra.instance().clear()
    try:
        hydra = Hydra("runner", Loader(search_path))
        GlobalHydra.instance().initialize(hydra)
        yield Composer(hydra, name or "config")
    finally:
        GlobalHydra.instance().clear()


def opened(overrides: Sequence[str]) -> list[str]:
    """`overrides`, with those that set a field of a named entry allowed to create it."""

    def creates(override: str) -> bool:
        whole_entry = override.partition("=")[2].startswith("{")
        depths = [override_key(override)[len(m) :].count(".") for m in _OPEN_MAPS if override.startswith(m)]
        return bool(depths) and (depths[0] > 0 or whole_entry)

    return [f"++{override}" if creates(override) else override for override in overrides]


def resolve(config: DictConfig) -> tuple[dict[str, Any], dict[str, str]]:
    """The resolved config and its links (see `RunSpec`)."""
    try:
        resolved = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raw = flatten(OmegaConf.to_container(config))
        missing = next((key for key, value in raw.items() if value == "???"), None)
        if missing or isinstance(error, MissingMandatoryValue):
            key = missing or error.full_key
            raise ConfigError(f"{key} has no value. Give it one: {key}=...") from error
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    raw = flatten(OmegaConf.to_container(config), lists=True)
    # What a resolver gave (`${now:}`, `${oc.env:}`) must stay as it was when the run began.
    links = {k: v for k, v in raw.items() if isinstance(v, str) and "${" in v and ":" not in v}
    return cast(dict[str, Any], resolved), links


def make_spec(composed: DictConfig, directory: str, command: Sequence[str] | None = None) -> RunSpec:
    """The checked spec of a composed config that still has its `hydra` node."""
    HydraConfig.instance().set_config(composed)
    with flag_override(composed.hydra.runtime, "readonly", False):
        composed.hydra.runtime.output_dir = os.path.abspath(directory)
    HydraConfig.instance().set_config(composed)
    task = copy.copy(composed)
    with flag_override(task, ["struct", "readonly"], False):
        del task["hydra"]
    config, links = resolve(task)
    read_settings(config)
    hydra = composed.hydra
    sources = [s.path for s in hydra.runtime.config_sources if s.schema == "file" and Path(s.path) != CONF]
    return RunSpec(
        directory=os.path.abspath(directory),
        config=config,
        links=links,
        choices={k: v for k, v in hydra.runtime.choices.items() if v and not k.startswith("hydra/")},
        overrides=list(cast(list[str], OmegaConf.to_container(hydra.overrides.task))),
        command=list(command or sys.argv),
        working_dir=hydra.runtime.cwd,
        config_dirs=sources,
        env={name: str(value) for name, value in hydra.job.env_set.items()},
        hydra_files={
            f"{hydra.output_subdir}/{name}.yaml": OmegaConf.to_yaml(node)
            for name, node in (
                ("config", task),
                ("hydra", HydraConfig.instance().cfg),
                ("overrides", hydra.overrides.task),
            )
            if hydra.output_subdir is not None
        },
        unused_hydra_keys=[
            key
            for key, is_set in (
                ("hydra.job.chdir", hydra.job.chdir),
                ("hydra.verbose", hydra.verbose),
                ("hydra/job_logging", hydra.runtime.choices.get("hydra/job_logging") not in (None, "default")),
            )
            if is_set
        ],
    )
