"""SiamFC++'s lists of JSON strings, translated to our policy, multiplier and freezer."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from runner.config.checks import NonNegative, Positive, check_value, read_as
from runner.config.clock import Clock
from runner.errors import ConfigError, suggestion
from runner.optim.freezer import Freezer, FreezeRule
from runner.optim.lr_multiplier import Multiplier, RatioRule
from runner.optim.phases import Chain, Piece

_KINDS = {"LinearLR": "linear", "CosineLR": "cosine", "ExponentialLR": "exponential"}


@dataclass(frozen=True)
class Transition:
    name: str
    start_lr: NonNegative
    end_lr: NonNegative
    max_epoch: Positive


@dataclass(frozen=True)
class MultiStage:
    name: str
    lr_stages: Sequence[Sequence[NonNegative]]


@dataclass(frozen=True)
class Ratio:
    name: str
    regex: str
    ratio: NonNegative


@dataclass(frozen=True)
class Freeze:
    name: str
    regex: str
    epoch: NonNegative
    freezed: bool


def lr_policy(clock: Clock, schedule: Sequence[Any]) -> Chain:
    pieces: list[Piece] = []
    for key, entry in _entries("lr_policy", schedule):
        name = str(entry.get("name"))
        if name == "MultiStageLR":
            pieces += _stages(key, read_as(key, MultiStage, entry), clock)
        elif name in _KINDS:
            phase = read_as(key, Transition, entry)
            pieces.append(Piece(key, _KINDS[name], phase.start_lr, phase.end_lr, clock.steps(phase.max_epoch)))
        else:
            raise ConfigError(f'{key}.name: "{name}" is no phase. {suggestion(name, [*_KINDS, "MultiStageLR"])}')
    return Chain(pieces, clock, "lr_policy.schedule")


def lr_multiplier(schedule: Sequence[Any]) -> Multiplier:
    multiplier = Multiplier({})
    for key, entry in _entries("lr_multiplier", schedule):
        rule = read_as(key, Ratio, entry)
        multiplier.add(f"{key} ({rule.name})", rule.name, RatioRule(rule.regex, rule.ratio))
    return multiplier


def freezer(clock: Clock, schedule: Sequence[Any], freeze_norm_stats: bool = True) -> Freezer:
    rules = {key: read_as(key, Freeze, entry) for key, entry in _entries("freezer", schedule)}
    translated = Freezer(clock, {}, freeze_norm_stats)
    # There every rule speaks at every epoch, saying the opposite before its own. So wherever one of
    # them turns, all are stated again in their order.
    for epoch in sorted({0, *(rule.epoch for rule in rules.values())}):
        for key, rule in rules.items():
            frozen = rule.freezed == (epoch >= rule.epoch)
            translated.add(f"{key} ({rule.name})", FreezeRule(rule.regex, frozen, epoch))
    return translated


def _stages(key: str, phase: MultiStage, clock: Clock) -> Iterator[Piece]:
    reached = 0.0
    for index, stage in enumerate(phase.lr_stages):
        if len(stage) != 2 or stage[0] <= reached:
            raise ConfigError(
                f"{key}.lr_stages[{index}]: {stage} is not valid. Give [last epoch, learning rate], with rising epochs."
            )
        yield Piece(key, "constant", stage[1], stage[1], clock.steps(stage[0]) - clock.steps(reached))
        reached = stage[0]


def _entries(group: str, schedule: Sequence[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for index, entry in enumerate(schedule):
        key = f"{group}.schedule[{index}]"
        try:
            parsed = json.loads(entry) if isinstance(entry, str) else entry
        except ValueError as error:
            raise ConfigError(f"{key} is not valid JSON: {error}.\nThe entry is: {entry}") from error
        check_value(key, parsed, dict)
        yield key, parsed
