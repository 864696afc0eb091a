"""Applying overrides to the config that a run has stored."""

import os
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.checks import fits
from runner.config.compose import composer, opened, resolve
from runner.config.composition.hydra_state import hydra_state, job_config
from runner.config.names import NAMES, OWN, interpolated, is_new_key, marked, name_of, read_settings, with_defaults
from runner.config.paths import anchored
from runner.config.secrets import ENV_SET, concealed, find_references, unset_tolerated, variables
from runner.config.settings import COMPONENTS
from runner.config.spec import RunSpec
from runner.config.tree import escaped, flatten, override_key, select, under
from runner.errors import ConfigError, suggestion

_GROUPS = (*COMPONENTS, "data", "launcher")


def amend(spec: RunSpec, overrides: list[str]) -> RunSpec:
    """`spec` with `overrides` applied. Only a group that is named anew is read from conf/ again."""
    if not (overrides or job_links(spec.links)):
        return spec
    config = OmegaConf.create(concealed(escaped(spec.config), spec.secrets))
    for key, link in spec.links.items():
        OmegaConf.update(config, key, link, merge=False)
    choices, own = dict(spec.choices), set(spec.config.get(OWN, ()))
    parsed = [_parse(text) for text in opened(overrides)]
    named = {override.key_or_group for override in parsed if isinstance(override.value(), str)}
    groups = (*_GROUPS, *named.intersection(("sampler", "adapter")) - own)
    for override in parsed:
        if (group := override.key_or_group) in groups:
            directories = [directory for directory in spec.config_dirs if os.path.isdir(directory)]
            with composer(directories, home=spec.home) as hydra:
                composed = OmegaConf.to_container(hydra.compose([override.input_line or ""]))
            config[group] = select(composed, group)
            own -= {name for name in own if under(name, group) and select(composed, name) == NAMES[name].default}
            own |= {name for name in select(composed, OWN, ()) if under(name, group)}
            if group == "loader":
                config.loader.update(vars(spec.settings.loader))
            if group == "data":  # The run's rule for splitting holds for any data. An older run has no such key.
                config.data.pop("keep_groups", None)
                config.data.update({k: v for k, v in spec.config["data"].items() if k == "keep_groups"})
            choices[group] = str(override.value())
    added = set()
    for override in parsed:
        key = override.key_or_group
        name = None if under(key, *own) else name_of(key)
        if name and (override.is_add() or override.is_force_add()):
            added.add(name)
        if key == "debug" and name and not isinstance(override.value(), dict):
            option = override.value()
            if name not in added or fits({"mode": option}, NAMES[name].type):
                if option != spec.settings.debug.mode:
                    raise ConfigError("debug cannot change once a run has begun. Start a new run with it.")
                continue
        if key not in groups:
            _set(config, override, is_known=bool(name) and is_new_key(key))
    read = interpolated(flatten(OmegaConf.to_container(config), lists=True).items())
    typed = {override_key(text): text for text in [*spec.overrides, *overrides]}
    with hydra_state(job_config(replace(spec, overrides=list(typed.values())))), unset_tolerated(spec.secrets):
        resolved, links = resolve(config)
        secrets = find_references(config, resolved, known=variables(spec.secrets.values()))
    secrets |= {key: reference for key, reference in spec.secrets.items() if under(key, ENV_SET)}
    if spec.changes_directory:
        resolved = anchored(resolved, spec.home)
    own |= {name for name in added if name in read or not fits(select(resolved, name), NAMES[name].type)}
    resolved = marked(resolved, own)
    read_settings(resolved)
    return replace(spec, config=resolved, links=links, secrets=secrets, choices=choices, resume_overrides=overrides)


def job_links(written: dict[str, Any]) -> dict[str, str]:
    """The keys whose values ask Hydra about the job, such as `${hydra:runtime.output_dir}`."""
    return {key: text for key, text in written.items() if isinstance(text, str) and "${hydra:" in text}


def changes(before: RunSpec, after: RunSpec) -> dict[str, tuple[Any, Any]]:
    old, new = flatten(with_defaults(before.config)), flatten(with_defaults(after.config))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _parse(text: str) -> Override:
    try:
        override = OverridesParser.create().parse_overrides([text])[0]
    except HydraException as error:
        raise ConfigError(f'Cannot read the override "{text}". Write key=value.') from error
    if override.is_sweep_override():
        raise ConfigError(
            f'"{text}" has several values, and a stored run takes one. `runner branch --multirun` tries each.'
        )
    if override.is_hydra_override() or override.key_or_group == "experiment":
        raise ConfigError(f"{override.key_or_group} only applies to a new run. Leave it out.")
    return override


def _set(config: DictConfig, override: Override, is_known: bool) -> None:
    key = override.key_or_group
    keys = list(flatten(OmegaConf.to_container(config), lists=True))
    if not (is_known or override.is_add() or override.is_force_add() or any(under(known, key) for known in keys)):
        raise ConfigError(f"{key}: the run's config has no such key. {suggestion(key, keys)}")
    try:
        if override.is_delete():
            parent, _, name = key.rpartition(".")
            del OmegaConf.select(config, parent)[name]
        else:
            OmegaConf.update(config, key, override.value(), merge=key != "loader.ramp")  # A ramp is given whole.
    except (OmegaConfBaseException, ValueError, TypeError) as error:
        raise ConfigError(f"{key}: cannot apply {override.input_line}: {error}") from error
