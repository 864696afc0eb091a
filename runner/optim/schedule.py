"""Setting the rates and the frozen set that belong to a step."""

import logging
import math
from bisect import bisect_right

from torch import nn
from torch.optim import Optimizer

from runner.border import read
from runner.errors import ConfigError
from runner.optim.freezer import Stage
from runner.optim.lr_multiplier import ParameterGroup
from runner.optim.optimizer import prepare_state
from runner.protocols import Policy, PolicyMembers

log = logging.getLogger(__name__)


def rate_at(policy: Policy, step: int) -> float:
    rate = policy(step)
    if not (hasattr(rate, "__float__") and 0 <= float(rate) < math.inf):
        raise ConfigError(f"lr_policy gives {rate!r} at step {step}. It must give a rate of 0 or more.")
    return float(rate)


def stage_at(stages: list[Stage], step: int) -> Stage:
    return stages[bisect_right(stages, step, key=lambda stage: stage.step) - 1]


def count_elements(model: nn.Module, stage: Stage) -> tuple[int, int]:
    """The trainable and the frozen parameter elements in `stage`."""
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    frozen = sum(sizes[name] for name in stage.frozen)
    return sum(sizes.values()) - frozen, frozen


def freeze(model: nn.Module, stage: Stage) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in stage.frozen)
        parameter.grad = None


class Schedule:
    def __init__(
        self, policy: Policy, groups: list[ParameterGroup], stages: list[Stage], model: nn.Module, optimizer: Optimizer
    ) -> None:
        self.policy, self.groups, self.stages = policy, groups, stages
        self.model, self.optimizer = model, optimizer
        self.stage: Stage | None = None
        self.lr = 0.0
        members = read(PolicyMembers, policy)
        self.observe, self.metric = members.observe, members.metric

    def apply(self, step: int) -> bool:
        """Set the rates and the frozen set of `step`; true if that set is new."""
        self.lr = rate_at(self.policy, step)
        for options, group in zip(self.optimizer.param_groups, self.groups, strict=True):
            options["lr"] = self.lr * group.ratio
        stage = stage_at(self.stages, step)
        if stage is self.stage:
            return False
        self.stage = stage
        freeze(self.model, stage)
        prepare_state(self.optimizer)
        self.train_mode()
        if stage.step == step and (stage.frozen or step):
            trainable, frozen = count_elements(self.model, stage)
            rules = f" ({', '.join(stage.rules)})" if stage.rules else ""
            log.info(f"freezer: iter {step}: {trainable:,} parameters trainable, {frozen:,} frozen{rules}")
        return True

    def train_mode(self) -> None:
        self.model.train()
        for name in self.stage.still if self.stage else ():
            self.model.get_submodule(name).eval()

    def rates(self) -> dict[str, float]:
        return {group.name: self.lr * group.ratio for group in self.groups}
