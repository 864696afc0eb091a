"""The config's names that are newer than format 1. A user who had one of them keeps it.

Read such a name with `ours`, never from the config itself and never by interpolation in a built-in option.
"""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal

from runner.config.checks import Auto, Count, Positive, Range, Whole, fits
from runner.config.tree import ABSENT, flatten, put, select, under

# The entry of a config that lists the names which are the user's own. It is there only if there are any.
OWN = "_own_"

DebugMode = Literal["smoke", "overfit", "anomaly"]
Dates = Literal["numbers", "day_first", "month_first", "text"]
PruneFactor = Annotated[float, Range("above 1", lambda x: x > 1)]
Marks = Sequence[float | str] | float | str
# Under `data`, for the table reader. Null leaves each to the reader's node.
TABLE_KEYS: dict[str, Any] = {
    "header": bool,
    "missing": Marks,
    "missing_target": Literal["error", "drop"],
    "dates": Dates,
    "ids": Literal["drop", "keep"],
    "split_by": str | int,
    "split_as": Literal["time", "group"],
}
_Node = Annotated[dict, Range("with a `_target_`", lambda node: "_target_" in node or "_given_" in node)]
_LORA = ("runner.models.lora.Lora", "runner.adapters.lora.Lora")
_Adapter = Annotated[dict, Range("of adapter=lora", lambda n: n == {"_target_": None} or n.get("_target_") in _LORA)]
# `${a.b}`, `${..b}`, and a key as the first argument of one of OmegaConf's resolvers.
_REFERENCE = re.compile(r"""\$\{\s*(oc\.(?:select|dict\.\w+|deprecated):\s*['"]?)?(\.*)([\w.]+)(?![\w.:])""")


def _section(**hints: Any) -> Any:
    def holds(given: dict[str, Any]) -> bool:
        return all(key in hints and fits(value, hints[key]) for key, value in given.items())

    return Annotated[dict, Range(f"of {', '.join(hints)}", holds)]


def _entries(key: str) -> Any:
    def holds(given: dict[str, Any]) -> bool:
        return all(entry is None or (isinstance(entry, dict) and key in entry) for entry in given.values())

    return Annotated[dict, Range(f"of named entries, each with `{key}`", holds)]


def _are_schedules(given: dict[str, Any]) -> bool:
    return all(e is None or (isinstance(e, dict) and e.keys() & {"phases", "sets"}) for e in given.values())


@dataclass(frozen=True)
class Name:
    default: Any  # as in conf/. It must mean what runner did before it had the name.
    form: Any  # an annotation that every value of ours fits
    group: bool = False
    since: int = 2  # the first format that has it


def _are_rules(given: dict[str, Any]) -> bool:
    return all(rule is None or (isinstance(rule, dict) and "regex" in rule) for rule in given.values())


def _is_table(name: str) -> bool:
    return name.lower().endswith((".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".jsonl"))


NAMES = {
    "init_rename": Name({}, Annotated[dict, Range("of named rules, each with regex and replacement", _are_rules)]),
    "data.test": Name(None, _Node | None),
    "data.test_path": Name(None, str | None),
    "data.test_share": Name(None, Annotated[float, Range("above 0 and below 1", lambda x: 0 < x < 1)] | None),
    "data.folds": Name(None, Annotated[int, Range("of 2 or more", lambda x: x >= 2)] | None),
    "data.fold": Name(None, Whole | None),
    "data.labels": Name(None, Annotated[str, Range("that names a table's file", _is_table)] | None),
    "data.file_column": Name(None, str | None),
    "data.label_column": Name(None, str | None),
    "data.split_folders": Name(True, bool),
    "data.cache": Name("auto", bool | Auto, since=3),
    **{f"data.{key}": Name(None, form | None) for key, form in TABLE_KEYS.items()},
    "trainer.val_batches": Name(None, Count | None),
    "trainer.max_minutes": Name(None, Positive | None),
    "trainer.slices": Name(None, Count | None, since=3),
    "trainer.max_tokens": Name(None, Positive | None, since=3),
    "trainer.activation_checkpointing": Name(None, str | None, since=3),
    "trainer.cudnn_benchmark": Name("auto", bool | Auto, since=3),
    "trainer.cuda_graphs": Name("auto", bool | Auto, since=4),
    "sweep.over": Name(["seed", "data.fold"], Sequence[str], since=3),
    "sweep.prune": Name(None, Literal["halving"] | None, since=3),
    "sweep.prune_factor": Name(3, PruneFactor, since=3),
    "sweep.share": Name(False, bool, since=3),
    "checkpoint.keep_every": Name(None, Count | None),
    "guard": Name(
        {"nonfinite": "stop", "spike": None, "max_in_a_row": 25},
        _section(nonfinite=Literal["stop", "skip"], spike=Positive | None, max_in_a_row=Count),
    ),
    "adapter": Name({"_target_": None}, _Adapter, group=True, since=3),
    "checkpoint.changes_only": Name("auto", bool | Auto, since=3),
    "checkpoint.sharded": Name("auto", bool | Auto, since=3),
    "updates": Name({}, _entries("params")),
    "sampler": Name({"_target_": None}, _Node, group=True),
    "schedules": Name({}, Annotated[dict, Range("of entries with `phases`", _are_schedules)]),
    "metrics": Name({}, _entries("_target_")),
    "debug": Name({"mode": None}, _section(mode=DebugMode | None), group=True),
}


def builtin_value(config: Mapping[str, Any], key: str) -> Any:
    """The value of a name, or of a key under one: the default where the config lacks it or it is the user's."""
    name = name_of(key)
    if name is None:
        raise KeyError(f"{key} is not in NAMES")
    default = copy.deepcopy(NAMES[name].default)
    value = default if is_own(config, name) else select(config, name, default)
    if isinstance(default, dict) and isinstance(value, dict) and "_target_" not in value:
        value = default | value
    return value if key == name else select(value, key.removeprefix(f"{name}."), None)


def is_own(config: Mapping[str, Any], key: str) -> bool:
    return under(key, *config.get(OWN, ()))


@lru_cache(maxsize=4096)
def name_of(key: str) -> str | None:
    return next((name for name in NAMES if under(key, name)), None)


def is_new_key(key: str) -> bool:
    """Whether the built-in defaults have `key` and those of format 1 did not."""
    name = name_of(key)
    return name is not None and (key == name or key in flatten(NAMES[name].default, name))


def with_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy to compare with others: the names that it lacks are filled in, and the list of own ones is left out."""
    filled = copy.deepcopy({key: value for key, value in config.items() if key != OWN})
    for name in NAMES:
        if not is_own(config, name):
            put(filled, name, builtin_value(config, name))
    return filled


def marked(config: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """`config`, in which those of `names` that it has are the user's own, and no others."""
    own = sorted({name for name in names if select(config, name) is not ABSENT})
    return {key: value for key, value in config.items() if key != OWN} | ({OWN: own} if own else {})


def as_stored(config: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The config of a run of that format, in which any name that is newer is the user's."""
    return marked(config, [*config.get(OWN, ()), *(key for key, name in NAMES.items() if name.since > version)])


def interpolated(written: Iterable[tuple[str, Any]], optional: bool = False) -> set[str]:
    """The names that these keys' unresolved values refer to. `optional`: only where a name may be absent."""
    found = set()
    for holder, value in written:
        for resolver, dots, path in _REFERENCE.findall(value) if isinstance(value, str) else ():
            name = name_of(".".join([*holder.split(".")[: -len(dots)], path]) if dots else path)
            if name and not under(holder, name) and (not optional or "select" in resolver):
                found.add(name)
    return found
