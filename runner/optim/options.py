"""Options of an optimizer, other than its rate, that follow a schedule or a policy."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from runner.config.checks import signature
from runner.errors import ConfigError, suggestion
from runner.optim.lr_multiplier import ParameterGroup
from runner.optim.values import Values

_SETS = re.compile(r"(?:updates\.(?P<update>[^.]+)\.)?optimizer\.(?P<field>\w+)(?:\.(?P<index>\d+))?")


@dataclass(frozen=True)
class Option:
    key: str  # of what sets it
    field: str
    index: int | None  # within a field such as `betas`
    at: Callable[[int], float]

    @property
    def path(self) -> str:
        return self.field if self.index is None else f"{self.field}.{self.index}"

    def applies_to(self, group: ParameterGroup) -> bool:
        return group.decay or self.field != "weight_decay"

    def get(self, options: dict[str, Any]) -> float:
        return options[self.field] if self.index is None else options[self.field][self.index]

    def put(self, options: dict[str, Any], value: float) -> None:
        if self.index is None:
            options[self.field] = value
        else:
            options[self.field] = tuple(value if i == self.index else x for i, x in enumerate(options[self.field]))

    def apply(self, step: int, optimizer: Optimizer, groups: Sequence[ParameterGroup]) -> None:
        value = self.at(step)
        for options, group in zip(optimizer.param_groups, groups, strict=True):
            if self.applies_to(group):
                self.put(options, value)


def scheduled_options(values: Values, optimizers: Mapping[str, Optimizer]) -> dict[str, list[Option]]:
    """By the name of each optimizer's update. A schedule that names the update wins over one for all."""
    wanted: dict[tuple[str | None, str], tuple[str, Option]] = {}
    for name, sets in values.sets.items():
        key = f"schedules.{name}.sets"
        if not (match := _SETS.fullmatch(sets)):
            raise ConfigError(
                f'{key}: "{sets}" is not an option of an optimizer. Write optimizer.<field> or '
                f'updates.<name>.optimizer.<field>. Your own code reads the value as run.values["{name}"].'
            )
        if (update := match["update"]) is not None and update not in optimizers:
            near = suggestion(update, optimizers) if any(optimizers) else "Write optimizer.<field>."
            raise ConfigError(f'{key}: there is no update "{update}". {near}')
        if match["field"] == "lr":
            raise ConfigError(
                f"{key}: lr_policy sets the learning rate, so a schedule cannot. Give these phases to lr_policy=phases."
            )
        option = Option(key, match["field"], int(match["index"]) if match["index"] else None, values.curves[name])
        if (update, option.path) in wanted:
            raise ConfigError(f"{key}: {wanted[update, option.path][1].key} is {sets} too. Remove one of them.")
        wanted[update, option.path] = name, option
    found = {}
    for update, optimizer in optimizers.items():
        own = {path: entry for owner in (None, update) for (of, path), entry in wanted.items() if of == owner}
        for name, option in own.values():
            _check_field(option, optimizer, update)
            _check_range(option, optimizer, values.curves[name].extremes())
        found[update] = [option for _, option in own.values()]
    return found


def momentum_option(at: Callable[[int], float], optimizer: Optimizer, others: Sequence[Option]) -> Option:
    """A policy's momentum goes where torch's schedulers put it."""
    fields, off = optimizer.param_groups[0], "lr_policy.scheduler.cycle_momentum=false"
    if "betas" not in fields and "momentum" not in fields:
        raise ConfigError(f"lr_policy cycles the momentum, and {type(optimizer).__name__} has none. Set {off}.")
    option = Option("lr_policy", "betas", 0, at) if "betas" in fields else Option("lr_policy", "momentum", None, at)
    for other in others:
        if other.path == option.path:
            raise ConfigError(f"{other.key}: lr_policy sets optimizer.{option.path} too. Remove this, or set {off}.")
    return option


def check_momentum_state(option: Option, optimizer: Optimizer, starts: Sequence[int]) -> None:
    """Parameters that begin to train without momentum get no buffer for it. SGD alone can add all of them later."""
    for step in starts if option.field == "momentum" else ():
        if option.at(step) == 0 and (step or not isinstance(optimizer, torch.optim.SGD)):
            raise ConfigError(
                f"{option.key}: the momentum is 0 at step {step}, where {type(optimizer).__name__} decides whether "
                "to keep one. Use a small value, such as 1e-6."
            )


def _check_field(option: Option, optimizer: Optimizer, update: str) -> None:
    numbers = []
    for field, value in optimizer.param_groups[0].items():
        entries = enumerate(value) if isinstance(value, tuple | list) else ()
        paths = {field: value} | {f"{field}.{index}": entry for index, entry in entries}
        numbers += [path for path, entry in paths.items() if type(entry) in (int, float) and path != "lr"]
    if option.path not in numbers:
        owner = type(optimizer).__name__ + (f" of updates.{update}" if update else "")
        one = " updates.<name>.optimizer.<field> names one optimizer." if update else ""
        raise ConfigError(f'{option.key}: {owner} has no number "{option.path}". It has {", ".join(numbers)}.{one}')
    parameter = signature(type(optimizer)).parameters.get(option.field)
    if parameter and parameter.annotation is int:
        raise ConfigError(f"{option.key}: {option.field} is a whole number, and a schedule gives fractions.")


def _check_range(option: Option, optimizer: Optimizer, extremes: Sequence[float]) -> None:
    """An optimizer checks its options only when it is made. torch's own are safe to make for that."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch.optim") and option.field in signature(kind).parameters:
        for value in extremes:
            options = {option.field: optimizer.defaults[option.field]}
            option.put(options, value)
            try:
                kind([torch.zeros(2, 2, requires_grad=True)], **options)
            except ValueError as error:
                raise ConfigError(
                    f"{option.key}: {error}. Keep the schedule's values in the range that the optimizer accepts."
                ) from error
