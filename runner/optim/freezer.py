"""Which parameters are frozen at each step."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from runner.config.checks import NonNegative, Whole
from runner.config.clock import Clock
from runner.errors import ConfigError
from runner.optim.adapted import adapted
from runner.optim.matching import check_regex, matching, matching_modules, read_rules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FreezeRule:
    regex: str
    frozen: bool = True
    epoch: NonNegative | None = None
    step: Whole | None = None
    mode: Literal["train", "eval"] | None = None  # of its modules, in training


@dataclass(frozen=True)
class Stage:
    """The frozen parameters from `step` until the next stage."""

    step: int
    frozen: frozenset[str]
    still: tuple[str, ...]  # the norm layers that keep their running statistics
    rules: tuple[str, ...]  # the rules that begin here
    modes: Mapping[str, str] = field(default_factory=dict, hash=False)  # of the modules whose mode a rule fixes

    def held_norms(self) -> str:
        """Says which norm layers are in eval mode during training, and how to change that."""
        names = ", ".join(self.still[:3]) + (f" and {len(self.still) - 3} more" if self.still[3:] else "")
        ruled = any(name in self.modes for name in self.still)
        keys = "a rule's mode=train" + ("" if ruled else " or freezer.freeze_norm_stats=false")
        return f"norm layers held in eval mode, with fixed statistics: {names}. With {keys} they keep learning."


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
        modes: dict[str, str] = {}
        for step in sorted({0, *(start for start, _, _ in self.rules)}):
            begun = {key: rule for start, key, rule in self.rules if start == step}
            for key, rule in begun.items():
                frozen.update(dict.fromkeys(_ruled(key, rule, model), rule.frozen))
                modes = _with_modes(modes, key, rule, model)
            names = frozenset(name for name, is_frozen in frozen.items() if is_frozen)
            if stages and names == stages[-1].frozen and modes == stages[-1].modes:
                continue
            if step >= self.clock.total_steps:
                log.warning("%s: step %d is past the end of the run.", ", ".join(begun), step)
            elif len(names) == len(frozen):
                raise ConfigError(
                    f"{', '.join(begun) or 'model'}: from step {step} no parameter is left to train. "
                    "Narrow the rule's regex, or add a rule with frozen=false."
                )
            else:
                still = _held_norms(model, names if self.freeze_norm_stats else frozenset(), modes)
                stages.append(Stage(step, names, still, tuple(begun), modes))
        return stages


def _ruled(key: str, rule: FreezeRule, model: nn.Module) -> list[str]:
    """To thaw a part of the model that has adapters is to thaw those. Its base needs a rule that matches none."""
    names, plan = matching(key, rule.regex, model), adapted(model)
    if rule.frozen or plan is None or not any(map(plan.adds, names)):
        return names
    own = [name for name in names if plan.adds(name) or name.replace(".base_layer.", ".") in plan.whole]
    if len(own) < len(names):
        log.info(
            f"{key} unfreezes the adapter and leaves its base frozen. A rule that matches only the base unfreezes that."
        )
    return own


def _with_modes(modes: dict[str, str], key: str, rule: FreezeRule, model: nn.Module) -> dict[str, str]:
    """A rule without a mode gives its modules the usual one back."""
    if not (modes or rule.mode):
        return modes
    modules = set(matching_modules(key, rule.regex, model))
    if rule.mode is None:
        return {name: mode for name, mode in modes.items() if name not in modules}
    if not modules:
        raise ConfigError(
            f'{key}.mode: "{rule.regex}" matches no whole submodule, only some of its parameters. '
            "Widen the regex, or leave mode out."
        )
    return modes | dict.fromkeys(sorted(modules), rule.mode)


def _held_norms(model: nn.Module, frozen: frozenset[str], modes: Mapping[str, str]) -> tuple[str, ...]:
    ids = {id(parameter) for name, parameter in model.named_parameters() if name in frozen}
    found = []
    for name, layer in model.named_modules():
        if getattr(layer, "track_running_stats", False):
            # A layer without parameters of its own follows the block that it is in.
            own = list(layer.parameters()) or list(model.get_submodule(name.rpartition(".")[0]).parameters())
            is_frozen = own and all(id(parameter) in ids for parameter in own)
            if modes.get(name, "eval" if is_frozen else "train") == "eval":
                found.append(name)
    return tuple(found)
