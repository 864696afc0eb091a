"""`schedules`: any number as a function of the step. Users see it as `run.values`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.config.checks import read_as
from runner.config.clock import Clock
from runner.errors import ConfigError, suggestion
from runner.optim.phases import AbsolutePhase, Chain, read_pieces


@dataclass(frozen=True)
class _Entry:
    phases: Sequence[Any] | Mapping[str, Any]
    sets: str | None = None


class UnknownSchedule(ConfigError, KeyError):
    """A KeyError too, so that `in` and `get` work."""

    def __str__(self) -> str:
        return str(self.args[0])


class Values(Mapping[str, float]):
    """The value of each schedule at `step`: the one being made, or in validation and after it the one just made."""

    def __init__(self) -> None:
        self.curves: dict[str, Chain] = {}
        self.sets: dict[str, str] = {}  # of the schedules that set an optimizer's option
        self.step = 0

    def __getitem__(self, name: str) -> float:
        if name not in self.curves:
            near = suggestion(str(name), self.curves) if self.curves else ""
            raise UnknownSchedule(f'run.values: there is no "{name}". Add schedules.{name} to the config. {near}')
        curve = self.curves[name]
        return curve(min(max(self.step, 0), curve.clock.total_steps - 1))

    def __iter__(self) -> Iterator[str]:
        return iter(self.curves)

    def __len__(self) -> int:
        return len(self.curves)

    def concerns(self) -> list[str]:
        return [concern for name, curve in self.curves.items() for concern in curve.concerns(f"schedules.{name}")]


def read_values(schedules: Mapping[str, Any], clock: Clock, step: int = 0) -> Values:
    values = Values()
    values.step = step
    for name, node in schedules.items():
        if node is not None:
            entry, key = read_as(f"schedules.{name}", _Entry, node), f"schedules.{name}.phases"
            values.curves[name] = Chain(read_pieces(key, entry.phases, clock, AbsolutePhase), clock, key)
            if entry.sets is not None:
                values.sets[name] = entry.sets
    return values
