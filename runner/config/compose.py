"""From overrides to a `RunSpec`, through Hydra."""

import argparse
import copy
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf._utils import get_omega_conf_dumper
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from runner.config.checks import check_value
from runner.config.composition.explain import explain
from runner.config.composition.hydra_state import hydra_state
from runner.config.composition.loader import ConfigLoader
from runner.config.composition.sources import project_conf
from runner.config.names import read_settings
from runner.config.options import CONF, is_gained
from runner.config.paths import anchored, innermost_existing, refuse_urls
from runner.config.secrets import ENV_SET, find_references, refer_to_copies
from runner.config.spec import RunSpec
from runner.config.tree import flatten, override_key
from runner.errors import ConfigError
from runner.store.moved import with_current_targets

# Maps whose entries users name themselves, so that a new one needs no "+".
_OPEN_MAPS: tuple[str, ...] = ("freezer.rules.", "lr_multiplier.rules.", "data.sources.", "data.transforms.")
_OPEN_MAPS += ("callbacks.", "metrics.", "updates.", "schedules.", "frozen.")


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

    def callbacks(self, composed: DictConfig) -> Callbacks:
        """Those under `hydra.callbacks`."""
        return Callbacks(composed)

    def answer(self, parser: argparse.ArgumentParser, options: argparse.Namespace) -> bool:
        """Print what one of Hydra's flags asks for, such as --cfg. Return whether there was such a flag."""
        overrides = options.overrides = opened(options.overrides)
        if options.help or options.hydra_help:
            (self.hydra.app_help if options.help else self.hydra.hydra_help)(self.name, parser, options)
        elif options.cfg:
            self.hydra.show_cfg(self.name, overrides, options.cfg, options.package, options.resolve)
        elif options.shell_completion:
            self.hydra.shell_completion(self.name, overrides)
        elif options.info:
            self.hydra.show_info(options.info, self.name, overrides)
        else:
            return False
        return True


@contextmanager
def composer(
    config_dirs: Sequence[str] = (), path: str | None = None, name: str | None = None, home: str = "."
) -> Iterator[Composer]:
    """`path` and `name` are `--config-path` and `--config-name`. `home` is where a project is looked for."""
    OmegaConf.register_new_resolver("short_id", lambda: secrets.token_hex(3), replace=True, use_cache=True)
    with hydra_state():
        search_path = create_config_search_path(os.path.abspath(path or CONF))
        if path:
            search_path.prepend("runner", f"file://{CONF}", SearchPathQuery(provider="schema"))
        if project := project_conf(home):
            search_path.prepend("project", f"file://{project}", SearchPathQuery("runner" if path else "main"))
        for directory in map(os.path.abspath, config_dirs):
            if not os.path.isdir(directory):
                raise ConfigError(f"--config-dir: {directory} is not a directory.")
            search_path.prepend("command-line", f"file://{directory}", SearchPathQuery(provider="schema"))
        hydra = GlobalHydra.instance().hydra = Hydra("runner", ConfigLoader(search_path, in_project=bool(project)))
        yield Composer(hydra, name or "config")


def reusing(loader: object) -> AbstractContextManager[None]:
    """Use it around the composing of many jobs, so that their files are read and merged only once."""
    return loader.reusing() if isinstance(loader, ConfigLoader) else nullcontext()


def failure_of(result: JobReturn) -> object:
    """The error of a failed job. The public `return_value` would print its overrides, with their secrets."""
    return result._return_value


def is_grid(sweeper: object) -> bool:
    # By name, because Hydra's search for plugins runs the module again, which makes a second class.
    return (type(sweeper).__module__, type(sweeper).__name__) == (BasicSweeper.__module__, BasicSweeper.__name__)


def in_one_batch(sweeper: Any) -> bool:
    """Make Hydra's grid sweeper launch all jobs at once, without composing them. Return whether it had a limit."""
    if not is_grid(sweeper):
        return False
    was_limited, sweeper.max_batch_size = sweeper.max_batch_size is not None, None
    sweeper.validate_batch_is_legal = lambda batch: None
    return was_limited


def opened(overrides: Sequence[str]) -> list[str]:
    """Put "++" (set or add) before the overrides that must work whether or not the config has their key.

    Those are the fields of named entries, and "+key" for an argument that an option has gained since it was released.
    """

    def creates(override: str) -> bool:
        whole_entry = override.partition("=")[2].startswith(("{", "${"))
        depths = [override_key(override)[len(m) :].count(".") for m in _OPEN_MAPS if override.startswith(m)]
        return bool(depths) and (depths[0] > 0 or whole_entry)

    def adds_again(override: str) -> bool:
        return override[:1] == "+" and override[:2] != "++" and is_gained(override_key(override))

    return [f"++{o}" if creates(o) else f"+{o}" if adds_again(o) else o for o in overrides]


def resolve(config: DictConfig) -> tuple[dict[str, Any], dict[str, str]]:
    """The resolved config and its links (see `RunSpec`)."""
    raw = flatten(OmegaConf.to_container(config), lists=True)
    try:
        resolved = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        missing = next((key for key, value in raw.items() if value == "???"), None)
        if missing or isinstance(error, MissingMandatoryValue):
            key = missing or error.full_key
            raise ConfigError(f"{key} has no value. Give it one: {key}=...") from error
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    # What a resolver gave (`${now:}`, `${oc.env:}`) must stay as it was when the run began.
    links = {k: v for k, v in raw.items() if isinstance(v, str) and "${" in v and ":" not in v}
    return with_current_targets(cast(dict[str, Any], resolved)), links


def make_spec(composed: DictConfig, directory: str, command: Sequence[str] | None = None) -> RunSpec:
    """The checked spec of a composed config that still has its `hydra` node."""
    path, hydra = Path(os.path.abspath(directory)), composed.hydra
    with flag_override(hydra.runtime, "readonly", False):
        hydra.runtime.output_dir = str(path)
    refer_to_copies(composed)
    task = copy.deepcopy(composed, {id(hydra): DictConfig({})})  # Copying the hydra node would take longest.
    with flag_override(task, ["struct", "readonly"], False):
        del task["hydra"]
    with hydra_state(composed):
        config, links = resolve(task)
        read_settings(config)
        refuse_urls(config, links)
        env = {name: str(value) for name, value in hydra.job.env_set.items()}
        node = cast(dict[str, Any], OmegaConf.to_container(hydra, enum_to_str=True))
        node["job"]["chdir"] = hydra.job.chdir
        node["verbose"] = list(hydra.verbose) if OmegaConf.is_list(hydra.verbose) else hydra.verbose
        check_value("hydra.verbose", node["verbose"], bool | str | list[str])
        files = {"config": task, "hydra": HydraConfig.instance().cfg, "overrides": hydra.overrides.task}
        folders = [source["path"] for source in node["runtime"]["config_sources"] if source["schema"] == "file"]
        own_logging = hydra.runtime.choices.get("hydra/job_logging") not in (None, "default")
        return RunSpec(
            directory=str(path),
            config=anchored(config, hydra.runtime.cwd) if hydra.job.chdir else config,
            links=links,
            choices={k: v for k, v in hydra.runtime.choices.items() if v and not k.startswith("hydra/")},
            overrides=node["overrides"]["task"],
            command=list(command or sys.argv),
            working_dir=hydra.runtime.cwd,
            config_dirs=[folder for folder in dict.fromkeys(folders) if Path(folder) != CONF],
            env=env,
            secrets=find_references(composed, config | {ENV_SET: env}),
            hydra_files={
                f"{hydra.output_subdir}/{name}.yaml": to_yaml(content)
                for name, content in files.items()
                if hydra.output_subdir is not None
            },
            unused_hydra_keys=["hydra/job_logging"] if own_logging else [],
            hydra={key: value for key, value in node.items() if key not in ("help", "hydra_help")},
            existing=innermost_existing(path),
        )


class _FastDumper(getattr(yaml, "CDumper", yaml.Dumper)):  # type: ignore[misc]
    yaml_representers = get_omega_conf_dumper().yaml_representers


def to_yaml(config: object) -> str:
    """`OmegaConf.to_yaml` through libyaml, which matters when a sweep writes the files of hundreds of jobs."""
    try:
        content = OmegaConf.to_container(config, enum_to_str=True)
        return yaml.dump(content, Dumper=_FastDumper, allow_unicode=True, sort_keys=False)
    except UnicodeEncodeError:  # libyaml cannot write a file name that is not valid UTF-8.
        return OmegaConf.to_yaml(config)
