"""`lr_multiplier=layerwise`: the rate falls by a factor with each layer from the head down."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from runner.config.checks import Share
from runner.errors import ConfigError
from runner.optim.lr_multiplier import Multiplier, ParameterGroup
from runner.optim.matching import check_regex, matching

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Layerwise(Multiplier):
    """The top layer has ratio 1, and each below it `decay` times the next. `rules` win over that."""

    def __init__(self, decay: Share = 0.75, regex: str = "auto", rules: Mapping[str, Any] | None = None) -> None:
        super().__init__(rules or {})
        check_regex("lr_multiplier", regex)
        self.decay, self.regex = decay, regex

    def unruled(self, model: nn.Module, names: list[str]) -> list[ParameterGroup]:
        depths = self._depths(model)
        top = max(depths.values())
        if top == 0:
            raise ConfigError(
                f"lr_multiplier: only one layer is found in {type(model).__name__}. Set lr_multiplier.regex to what "
                r"the names of one layer share, such as '^blocks\.\d+'. `runner plan --names` lists them."
            )
        return [
            ParameterGroup(
                f"layer_{depth}", self.decay ** (top - depth), names=[n for n in names if depths[n] == depth]
            )
            for depth in range(top + 1)
        ]

    def _depths(self, model: nn.Module) -> dict[str, int]:
        names = [name for name, _ in model.named_parameters()]
        if self.regex != "auto":
            matching("lr_multiplier", self.regex, model)
            return _in_order(names, {name: found[0] for name in names if (found := re.search(self.regex, name))})
        if any(kind.__module__.startswith("timm.") and "group_matcher" in vars(kind) for kind in type(model).__mro__):
            from timm.models import group_parameters

            return group_parameters(model, model.group_matcher(coarse=False), reverse=True)  # type: ignore[operator]
        owners: dict[int, int] = {}
        index = 0
        for block in list(_blocks(model)) or model.children():
            index += any(p.dim() > 1 for p in block.parameters())  # A norm layer stays with the block before it.
            owners |= dict.fromkeys(map(id, block.parameters()), index)
        return _in_order(names, {name: owners[id(p)] for name, p in model.named_parameters() if id(p) in owners})


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS):
            yield child
        else:
            yield from _blocks(child)


def _in_order(names: list[str], layers: Mapping[str, object]) -> dict[str, int]:
    """All before the first of `layers` is one more, and so is all after the last. The rest joins the one before."""
    last = max((index for index, name in enumerate(names) if name in layers), default=-1)
    numbers: dict[object, int] = {}
    depths, layer = {}, object()
    for index, name in enumerate(names):
        layer = layers.get(name, None if index > last else layer)
        depths[name] = numbers.setdefault(layer, len(numbers))
    return depths
