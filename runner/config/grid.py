"""The jobs of a grid: every combination of the swept values, with those of `sweep.zip` taken together."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, TypeVar

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from runner.config.checks import check_value
from runner.config.names import builtin_value
from runner.config.spec import RunSpec
from runner.errors import ConfigError, suggestion

T = TypeVar("T")
Columns = dict[str, list[str]]  # for each key as it was typed, one override for each of its values


def grid(columns: Columns, zipped: Sequence[str]) -> list[list[str]]:
    """The overrides of each job."""
    return [[job[key] for key in columns] for job in crossed(axes(columns, zipped))]


def read_columns(overrides: list[str]) -> Columns:
    """Read overrides in Hydra's sweep syntax."""
    try:
        return columns_of(OverridesParser.create().parse_overrides(overrides))
    except HydraException as error:
        raise ConfigError(f"Cannot sweep over {' '.join(overrides)}: {str(error).splitlines()[0]}") from error


def columns_of(overrides: list[Override]) -> Columns:
    return {o.get_key_element(): [text for (text,) in BasicSweeper.split_arguments([o], None)[0]] for o in overrides}


def axes(columns: Mapping[str, Sequence[T]], zipped: Sequence[str]) -> list[list[dict[str, T]]]:
    """An axis for each key, and one for all zipped keys, in the place of the first. An axis is a list of choices."""
    names, wanted = {key.lstrip("+"): key for key in columns}, [name.lstrip("+") for name in zipped]
    for name in wanted:
        if name not in names:
            near = suggestion(name, names)
            advice = near if near.startswith("Did") else f"Give them, as in {name}=a,b."
            raise ConfigError(f'sweep.zip: the command gives no values for "{name}". {advice}')
    together = [key for name, key in names.items() if name in wanted]
    if len({len(columns[key]) for key in together}) > 1:
        counts = ", ".join(f"{key} has {len(columns[key])}" for key in together)
        raise ConfigError(f"sweep.zip pairs its keys' values in order, so each needs the same number: {counts}.")
    groups = dict.fromkeys(tuple(together) if key in together else (key,) for key in columns)
    return [
        [dict(zip(keys, values, strict=True)) for values in zip(*(columns[key] for key in keys), strict=True)]
        for keys in groups
    ]


def crossed(found: list[list[dict[str, T]]]) -> list[dict[str, T]]:
    return [{key: value for choice in choices for key, value in choice.items()} for choices in product(*found)]


def zipped_keys(config: DictConfig) -> list[str]:
    """`sweep.zip` of the sweep's own config, which is composed before those of its jobs."""
    keys = builtin_value(OmegaConf.to_container(config), "sweep.zip")  # type: ignore[arg-type]
    check_value("sweep.zip", keys, Sequence[str])
    return list(keys)


def zip_in(sweeper: Any, zipped: list[str]) -> None:
    """Make Hydra's grid sweeper pair the values of these keys."""

    def split(overrides: list[Override], most: int | None) -> list[list[list[str]]]:
        return list(BasicSweeper.split_overrides_to_chunks(grid(columns_of(overrides), zipped), most))

    if zipped:
        sweeper.split_arguments = split


def require_zipped(jobs: list[RunSpec], zipped: list[str] | None) -> None:
    """Refuse a `sweep.zip` that the jobs were not made by. `zipped` is None if they are no grid."""
    if all(list(job.settings.sweep.zip) == (zipped or []) for job in jobs):
        return
    if zipped is None:
        raise ConfigError(
            "sweep.zip pairs the values of a grid, and this sweeper draws each key by itself. Use a grid, or write "
            "each variant as an option of a config group and search over that."
        )
    raise ConfigError(
        "sweep.zip decides which jobs there are, so a swept option cannot set it. Give it in the command."
    )
