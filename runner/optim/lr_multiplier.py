"""Parameter groups, each with a ratio to the policy's rate."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from runner.config.checks import NonNegative
from runner.optim.matching import check_regex, matching, read_rules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RatioRule:
    regex: str
    ratio: NonNegative


@dataclass
class ParameterGroup:
    name: str
    ratio: float
    decay: bool = True
    names: list[str] = field(default_factory=list)


class Multiplier:
    """The last rule that matches a parameter gives its ratio; one that no rule matches has ratio 1."""

    def __init__(self, rules: Mapping[str, Any]) -> None:
        self.rules: list[tuple[str, str, RatioRule]] = []
        for key, rule in read_rules("lr_multiplier", RatioRule, rules).items():
            self.add(key, key.removeprefix("lr_multiplier.rules."), rule)

    def add(self, key: str, name: str, rule: RatioRule) -> None:
        check_regex(key, rule.regex)
        self.rules.append((key, name, rule))

    def __call__(self, model: nn.Module) -> list[ParameterGroup]:
        groups = [ParameterGroup(name, rule.ratio) for _, name, rule in self.rules]
        rest = ParameterGroup("", 1.0)
        owners = {name: rest for name, _ in model.named_parameters()}
        for group, (key, _, rule) in zip(groups, self.rules, strict=True):
            owners.update(dict.fromkeys(matching(key, rule.regex, model), group))
        for name, group in owners.items():
            group.names.append(name)
        for group, (key, _, _) in zip(groups, self.rules, strict=True):
            if not group.names:
                log.warning("%s is ignored: later rules take every parameter that it matches.", key)
        others = self.unruled(model, rest.names)
        for other in others:
            if any(group.name == other.name for group in groups):
                other.name = "unmatched" if other.name == "default" else f"{other.name}/unmatched"
        return [group for group in (*groups, *others) if group.names]

    def unruled(self, model: nn.Module, names: list[str]) -> list[ParameterGroup]:
        """The groups of the parameters that no rule matches."""
        return [ParameterGroup("default", 1.0, names=names)]


def spare_from_decay(groups: list[ParameterGroup], model: nn.Module) -> list[ParameterGroup]:
    """Move each group's biases and norm parameters to a twin group without weight decay."""
    spared = set()
    for name, _ in model.named_parameters():
        owner, _, own_name = name.rpartition(".")
        layer = model.get_submodule(owner)
        # By class name, which also finds the norm layers that other libraries define.
        is_norm = any("Norm" in kind.__name__ for kind in type(layer).__mro__)
        if "bias" in own_name.split("_") or (is_norm and own_name in ("weight", "scale", "gamma", "beta")):
            spared.add(name)
    halves = [
        ParameterGroup(group.name + suffix, group.ratio, decay, [n for n in group.names if (n in spared) != decay])
        for group in groups
        for suffix, decay in (("", True), ("/no_decay", False))
    ]
    return [half for half in halves if half.names]
