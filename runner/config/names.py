"""Reading the keys that are newer than the first release. A user whose config already had such a name keeps it.

So read these keys with `builtin_value`: never from the config itself, and never by interpolation in a built-in option.
"""

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import lru_cache
from typing import Any

from runner.config.checks import check_value, read_as
from runner.config.settings import COMPONENTS, KEYS, SECTIONS, TABLE_KEYS, Settings
from runner.config.tree import ABSENT, flatten, put, select, under
from runner.errors import ConfigError

OWN = "_own_"  # The entry of a config that lists the names which are the user's own, if there are any.
_NEWER = [name for name, declared in KEYS.items() if declared.since > 1]
# The names that a user may own. A new section, such as `guard`, is owned as a whole.
NAMES = {name: KEYS[name] for name in _NEWER if name.rpartition(".")[0] not in _NEWER}
# `${a.b}`, `${..b}`, and a key as the first argument of one of OmegaConf's resolvers.
_REFERENCE = re.compile(r"""\$\{\s*(oc\.(?:select|dict\.\w+|deprecated):\s*['"]?)?(\.*)([\w.]+)(?![\w.:])""")


def read_settings(config: dict[str, Any]) -> Settings:
    """Check the plain keys of a resolved config. A key that is missing, or is the user's own, gets its default."""
    builtin = {key: copy.copy(value) for key, value in config.items()}
    for name, declared in NAMES.items():
        value = builtin_value(config, name)
        if name not in SECTIONS:
            check_value(name, value, declared.type)
        if "." not in name or name.partition(".")[0] in config:
            put(builtin, name, value)
    values: dict[str, Any] = {entry.name: builtin.get(entry.name) for entry in fields(Settings)}
    for name, value in values.items():
        check_value(name, value, dict if name in SECTIONS else KEYS[name].type)
        if name in SECTIONS:
            known = {key: each for key, each in value.items() if key in SECTIONS[name]}
            values[name] = read_as(name, Settings.__annotations__[name], known)
    for key in (*COMPONENTS, "data", "callbacks"):
        if not isinstance(config.get(key), dict):
            raise ConfigError(
                f"{key}: {config.get(key)!r} is not valid. "
                f"Choose an option: {key}=<name>, or in a file `- {key}: <name>` under `defaults:`."
            )
    return Settings(**values)


def builtin_value(config: Mapping[str, Any], key: str) -> Any:
    """The value that runner acts on: the config's, or what runner did before the key if it is missing or the user's."""
    name = name_of(key)
    if name is None:
        raise KeyError(f"{key} is not in NAMES")
    default, earlier = copy.deepcopy(NAMES[name].default), NAMES[name].earlier
    unset = default if earlier is ABSENT else earlier
    value = unset if is_own(config, name) else select(config, name, unset)
    if isinstance(default, dict) and isinstance(value, dict) and "_target_" not in value:
        value = default | value
    return value if key == name else select(value, key.removeprefix(f"{name}."), None)


def table_keys(config: Mapping[str, Any], target: object) -> list[str]:
    """Those of `TABLE_KEYS` that the dataset `target` is given. A run from before data.keep_groups gave texts none."""
    if target == "runner.data.tables.table.Table":
        return list(TABLE_KEYS)
    if target == "runner.data.tables.table.Rows":
        return ["header", "missing", "dates"]
    grouping = ["split_by"] if builtin_value(config, "data.keep_groups") else []
    if target == "runner.data.text.text_table.TextTable" and "keep_groups" in config["data"]:
        return ["header", "dates", "split_as", *grouping]
    return grouping if target == "runner.data.text.instructions.Instructions" else []


def is_own(config: Mapping[str, Any], key: str) -> bool:
    return under(key, *config.get(OWN, ()))


@lru_cache(maxsize=4096)
def name_of(key: str) -> str | None:
    return next((name for name in NAMES if under(key, name)), None)


def is_new_key(key: str) -> bool:
    """Whether the built-in defaults have `key` and those of format 1 did not."""
    name = name_of(key)
    return name is not None and (key == name or key in flatten(NAMES[name].default, name))


def with_defaults(config: Mapping[str, Any], as_if_new: bool = False) -> dict[str, Any]:
    """A copy that can be compared with configs of any age: missing keys are filled in, and `OWN` is left out.

    `as_if_new` fills in the defaults of new runs, so that an old run equals a new one of the same command.
    """
    filled = copy.deepcopy({key: value for key, value in config.items() if key != OWN})
    for name in NAMES:
        if not is_own(config, name):
            is_unset = as_if_new and select(config, name) is ABSENT
            put(filled, name, copy.deepcopy(NAMES[name].default) if is_unset else builtin_value(config, name))
    return filled


def marked(config: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """A copy of `config` that lists under `OWN` those of `names` that it has."""
    own = sorted({name for name in names if select(config, name) is not ABSENT})
    return {key: value for key, value in config.items() if key != OWN} | ({OWN: own} if own else {})


def as_stored(config: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The config of a stored run. Any name in it that is newer than its format `version` must be the user's."""
    return marked(config, [*config.get(OWN, ()), *(key for key, name in NAMES.items() if name.since > version)])


def interpolated(written: Iterable[tuple[str, Any]], optional: bool = False) -> set[str]:
    """The `NAMES` that these unresolved values refer to. With `optional`, only through `oc.select`."""
    found = set()
    for holder, value in written:
        for resolver, dots, path in _REFERENCE.findall(value) if isinstance(value, str) else ():
            name = name_of(".".join([*holder.split(".")[: -len(dots)], path]) if dots else path)
            if name and not under(holder, name) and (not optional or "select" in resolver):
                found.add(name)
    return found
