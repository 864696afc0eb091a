"""Hydra's composition errors, reworded to give the nearest valid name."""

import re
from collections.abc import Sequence

from hydra._internal.hydra import Hydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import OmegaConf

from runner.config.tree import flatten, override_key
from runner.errors import suggestion

GLOBAL_PACKAGE = 'Make "# @package _global_" the very first line of its file, with no "---" before it.'


def explain(error: Exception, hydra: Hydra, name: str, overrides: Sequence[str]) -> str:
    message = str(error)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, option = error.missing_cfg_file.rpartition("/")
        return (
            f'{group}: there is no option "{option}". {suggestion(option, error.options)}\n'
            f"An option of your own is a file {group}/{option}.yaml in a project's conf/ or under --config-dir."
        )
    if "BasicSweeper does not support sweep type" in message:
        key = next((override_key(o) for o in overrides if "interval(" in o), "A key")
        return f"{key} has an interval, and a grid needs a list of values. Add hydra/sweeper=optuna to search it."
    if isinstance(error, OverrideParseException):
        return (
            f'Cannot read the override "{error.override}": {message.splitlines()[0]}\n'
            "Write key=value. A value with special characters needs two pairs of quotes: 'key=\"value\"'."
        )
    if match := re.search(r"In '([^']+)': Could not override '[^'@]+@experiment\.", message):
        return f"{match[1]}: its keys are not at the top of the config. {GLOBAL_PACKAGE}"
    if message.startswith("In '"):  # The fault is in a file's defaults list, not on the command line.
        message = message.partition("\nTo append")[0]
    elif match := re.search(r"Could not override '([^']+)'", message):
        return _unknown_key(match[1], hydra, name, overrides)
    if isinstance(error, UnicodeDecodeError):
        return f"A YAML file of yours is not UTF-8 ({error}). Save it as UTF-8."
    cause = f"\n{str(error.__cause__).splitlines()[0]}" if str(error.__cause__ or "") else ""
    return message.partition("Config search path:")[0].strip() + cause


def _unknown_key(key: str, hydra: Hydra, name: str, overrides: Sequence[str]) -> str:
    groups = hydra.list_all_config_groups()
    chosen = [o for o in overrides if override_key(o) in groups and override_key(o) != key]
    try:
        # The first option of each sweep stands for the rest.
        composed = hydra.compose_config(name, [o.partition(",")[0] for o in chosen], RunMode.RUN)
        keys = list(flatten(OmegaConf.to_container(composed)))
    except HydraException:
        keys = []
    same_name = [k for k in keys if k.endswith(f".{key}") and not k.startswith("hydra.")]
    parent = key.rpartition(".")[0]
    siblings = [k for k in keys if parent and k.rpartition(".")[0] == parent]
    advice = suggestion(key, [*keys, *groups])
    if same_name:
        advice = f'Did you mean "{min(same_name, key=len)}"?'
    elif siblings:
        advice = suggestion(key.rpartition(".")[2], [k.rpartition(".")[2] for k in siblings])
        advice = advice.replace('mean "', f'mean "{parent}.')
    elif not advice.startswith("Did"):
        advice = "`runner --cfg job` lists the keys."
    return f"{key}: the config has no such key. {advice}\nTo pass a new argument to a component, write +{key}=..."
