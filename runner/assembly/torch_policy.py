"""`lr_policy=torch`: one of torch's schedulers, stepped through the whole run once and then read by step."""

import math
from array import array
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from runner.assembly.instantiate import blamed, build_callable, locate
from runner.config.checks import NonNegative, check_arguments, signature
from runner.config.clock import Clock
from runner.errors import ConfigError

_KEY = "lr_policy.scheduler"


class TorchPolicy:
    """`scheduler` is a config node without its `optimizer`, and steps after each `interval`."""

    def __init__(
        self, clock: Clock, lr: NonNegative, scheduler: Mapping[str, Any], interval: Literal["step", "epoch"] = "step"
    ) -> None:
        if interval == "epoch":
            clock.require_epochs("lr_policy.interval=epoch")
        self.period = 1 if interval == "step" else clock.steps_per_epoch
        self.interval, self.length = interval, math.ceil(clock.total_steps / self.period)
        self.auto = dict.fromkeys(("total_steps", "T_max", "total_iters"), self.length)
        self.auto |= {"epochs": clock.epochs, "steps_per_epoch": clock.steps_per_epoch // self.period}

        stand_in = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr)
        (group,) = stand_in.param_groups
        group["momentum"] = math.nan  # until a scheduler sets it
        made = self._scheduler(_KEY, scheduler, stand_in)
        stand_in.step()  # or the scheduler warns that it is stepped first
        self.cycle = made.total_steps if isinstance(made, OneCycleLR) else None
        if self.cycle is not None and self.cycle < self.length:
            raise ConfigError(
                f"{_KEY}: the cycle ends after {self.cycle} {interval}s, but the run has {self.length}. "
                "Set total_steps to auto."
            )
        self.rates, self.momenta = array("d"), array("d")
        with blamed(_KEY, dict(scheduler)):
            for tick in range(self.length):
                if tick:
                    made.step()
                if not 0 <= group["lr"] < math.inf:
                    raise ConfigError(
                        f"{_KEY} gives {group['lr']} at {interval} {tick}. A learning rate must be 0 or more."
                    )
                self.rates.append(group["lr"])
                self.momenta.append(group["momentum"])
        sets_momentum = not math.isnan(self.momenta[-1])
        if sets_momentum and math.isnan(self.momenta[0]):
            raise ConfigError(f"{_KEY} sets the momentum only later in the run. Have it set one when it is made.")
        self.momentum_at = self._momentum if sets_momentum else None

    def __call__(self, step: int) -> float:
        return self.rates[step // self.period]

    def concerns(self) -> list[str]:
        if self.cycle is None or self.cycle == self.length:
            return []
        return [f"{_KEY}: the run ends after {self.length} {self.interval}s of a cycle of {self.cycle}."]

    def _momentum(self, step: int) -> float:
        return self.momenta[step // self.period]

    def _scheduler(self, key: str, node: Mapping[str, Any], optimizer: Optimizer) -> LRScheduler:
        if not isinstance(node.get("_target_"), str):
            raise ConfigError(f"{key} needs a `_target_`, such as torch.optim.lr_scheduler.CosineAnnealingLR.")
        target = locate(f"{key}._target_", node["_target_"])
        if ReduceLROnPlateau in getattr(target, "__mro__", ()):
            raise ConfigError(
                f"{key}: ReduceLROnPlateau needs validation results. Use lr_policy=plateau, which does the same."
            )
        if "optimizer" not in signature(target).parameters:
            raise ConfigError(f"{key}: {node['_target_']} takes no `optimizer`, so it is not a scheduler.")
        for name in {"optimizer", "last_epoch"} & node.keys():
            if node[name] != -1:
                raise ConfigError(f"{key}.{name} is set by runner, also on resume. Remove it.")
        arguments = {
            name: self._argument(f"{key}.{name}", self.auto.get(name, value) if value == "auto" else value, optimizer)
            for name, value in node.items()
            if name not in ("_target_", "_partial_")
        }
        if unknown := [name for name, value in arguments.items() if value == "auto"]:
            raise ConfigError(f"{key}.{unknown[0]}: only {', '.join(self.auto)} can be auto. Give a number.")
        check_arguments(key, target, arguments | {"optimizer": optimizer}, typed=False)
        with blamed(key, dict(node)):
            return target(optimizer=optimizer, **arguments)

    def _argument(self, key: str, value: Any, optimizer: Optimizer) -> Any:
        """A node within a scheduler's is another scheduler, or a function such as `lr_lambda`."""
        if isinstance(value, list):
            return [self._argument(f"{key}.{index}", entry, optimizer) for index, entry in enumerate(value)]
        if not (isinstance(value, dict) and isinstance(value.get("_target_"), str)):
            return value
        if "optimizer" in signature(locate(f"{key}._target_", value["_target_"])).parameters:
            return self._scheduler(key, value, optimizer)
        return build_callable(key, value)
