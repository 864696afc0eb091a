"""Which parameters are frozen at each step."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from runner.clock import Clock
from runner.config.checks import NonNegative, Whole
from runner.errors import ConfigError
from runner.optim.matching import check_regex, matching, read_rules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FreezeRule:
    regex: str
    frozen: bool = True
    epoch: NonNegative | None = None
    step: Whole | None = None


@dataclass(frozen=True)
class Stage:
    """The frozen parameters from `step` until the next stage."""

    step: int
    frozen: frozenset[str]
    still: tuple[str, ...]  # the norm layers that keep their running statistics
    rules: tuple[str, ...]  # the rules that begin here


class Freezer:
    """Of the rules that have begun and match a parameter, the latest wins, then the last written."""

    def __init__(self, clock: Clock, rules: Mapping[str, Any], freeze_norm_stats: bool = True) -> None:
        self.clock, self.freeze_norm_stats = clock, freeze_norm_stats
        self.rules: list[tuple[int, str, FreezeRule]] = []
        for key, rule in read_rules("freezer", FreezeRule, rules).items():
            self.add(key, rule)

    def add(self, key: str, rule: FreezeRule) -> None:
        check_regex(key, rule.regex)
        start = self.clock.either(rule.step, rule.epoch, f"{key}.step and {key}.epoch") or 0
        self.rules.append((start, key, rule))

    def __call__(self, model: nn.Module) -> list[Stage]:
        """The stages of the run. `model` must still have the `requires_grad` flags it was created with."""
        frozen = {name: not parameter.requires_grad for name, parameter in model.named_parameters()}
        stages: list[Stage] = []
        for step in sorted({0, *(start for start, _, _ in self.rules)}):
            begun = {key: rule for start, key, rule in self.rules if start == step}
            for key, rule in begun.items():
                frozen.update(dict.fromkeys(matching(key, rule.regex, model), rule.frozen))
            names = frozenset(name for name, is_frozen in frozen.items() if is_frozen)
            if stages and names == stages[-1].frozen:
                continue
            if step >= self.clock.total_steps:
                log.warning("%s: step %d is past the end of the run.", ", ".join(begun), step)
            elif len(names) == len(frozen):
                raise ConfigError(
                    f"{', '.join(begun) or 'model'}: from step {step} no parameter is left to train. "
                    "Narrow the rule's regex, or add a rule with frozen=false."
                )
            else:
                still = _frozen_norms(model, names) if self.freeze_norm_stats else ()
                stages.append(Stage(step, names, still, tuple(begun)))
        return stages


def _frozen_norms(model: nn.Module, frozen: frozenset[str]) -> tuple[str, ...]:
    ids = {id(parameter) for name, parameter in model.named_parameters() if name in frozen}
    found = []
    for name, layer in model.named_modules():
        if getattr(layer, "track_running_stats", False):
            # A layer without parameters of its own follows the block that it is in.
            own = list(layer.parameters()) or list(model.get_submodule(name.rpartition(".")[0]).parameters())
            if own and all(id(parameter) in ids for parameter in own):
                found.append(name)
    return tuple(found)
