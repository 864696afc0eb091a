"""Setting the rates, the scheduled values and the frozen set that belong to a step."""

import logging
import math
from bisect import bisect_right
from dataclasses import dataclass, field

from torch import nn
from torch.optim import Optimizer

from runner.errors import ConfigError
from runner.introspection.members import read
from runner.optim.edits.edits import Edits
from runner.optim.freezer import Stage
from runner.optim.lr_multiplier import ParameterGroup
from runner.optim.optimizer import prepare_state
from runner.optim.options import Option, check_momentum_state, momentum_option, scheduled_options
from runner.optim.values import Values
from runner.protocols import Policy, PolicyMembers

log = logging.getLogger(__name__)


def rate_at(policy: Policy, step: int) -> float:
    rate = policy(step)
    if not (hasattr(rate, "__float__") and 0 <= float(rate) < math.inf):
        raise ConfigError(f"lr_policy gives {rate!r} at step {step}. It must give a learning rate of 0 or more.")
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


@dataclass
class Rates:
    """One optimizer's rates: its policy's, times `scale`, times the ratio of each group."""

    policy: Policy
    groups: list[ParameterGroup]
    optimizer: Optimizer
    scale: float = 1.0
    name: str = ""  # of its update, where the run has `updates`
    lr: float = 0.0
    options: list[Option] = field(default_factory=list)  # its others that change with the step
    by_group: list[float] = field(default_factory=list)  # the step's rates, where the policy sets them itself

    def __post_init__(self) -> None:
        self.set_by_policy = read(PolicyMembers, self.policy).group_rates

    def apply(self, step: int) -> None:
        if self.set_by_policy:
            self.by_group = self.set_by_policy(step)
            self.lr = self.by_group[0]
        else:
            self.set(rate_at(self.policy, step) * self.scale)
        for option in self.options:
            option.apply(step, self.optimizer, self.groups)

    def of(self, group: int) -> float:
        is_set = group < len(self.by_group)  # A callback may have added the group since.
        return self.by_group[group] if is_set else self.lr * self.groups[group].ratio

    def set(self, lr: float) -> None:
        self.lr = lr
        for options, group in zip(self.optimizer.param_groups, self.groups, strict=True):
            options["lr"] = self.lr * group.ratio


class Schedule:
    def __init__(
        self,
        policy: Policy,
        groups: list[ParameterGroup],
        stages: list[Stage],
        model: nn.Module,
        optimizer: Optimizer,
        each: list[Rates] | None = None,
        values: Values | None = None,
    ) -> None:
        """`each`: the rates of every optimizer, where there are several."""
        self.policy, self.groups, self.stages = policy, groups, stages
        self.model, self.optimizer = model, optimizer
        self.each = each or [Rates(policy, groups, optimizer)]
        self.stage: Stage | None = None
        self.edits: Edits | None = None  # of users' code
        self.expects_edits = False  # Users' code has the run at every step, so each step looks for them.
        self.lr = 0.0  # of the first optimizer
        policies = {id(rates.policy): read(PolicyMembers, rates.policy) for rates in self.each}
        self.observers = [(members.observe, members.metric) for members in policies.values() if members.observe]
        self.values = Values() if values is None else values
        self.momenta: dict[str, Option] = {}  # that policies set, by the name in the log
        options = scheduled_options(self.values, {rates.name: rates.optimizer for rates in self.each})
        for rates in self.each:
            rates.options = options[rates.name]
            if momentum_at := policies[id(rates.policy)].momentum_at:
                option = momentum_option(momentum_at, rates.optimizer, rates.options)
                rates.options.append(option)
                self.momenta[f"{rates.name}/lr_policy/momentum".lstrip("/")] = option
                log.info(f"lr_policy sets the {option.path} of {type(rates.optimizer).__name__} at every step.")
            for option in rates.options:
                check_momentum_state(option, rates.optimizer, [stage.step for stage in stages])

    def apply(self, step: int) -> bool:
        """Set the rates and the frozen set of `step`; true if other parameters train from now on."""
        self.values.step = step
        stage = self.stages[0] if len(self.stages) == 1 else stage_at(self.stages, step)
        is_new = stage is not self.stage
        is_edited = (is_new or self.expects_edits) and self.edits is not None and self.edits.take_changes()
        for rates in self.each:
            rates.apply(step)
        self.lr = self.each[0].lr
        if not (is_new or is_edited):
            return False
        self.stage = stage
        freeze(self.model, stage)
        kept = self.edits.impose(stage, is_new) if self.edits else set()
        for rates in self.each:
            prepare_state(rates.optimizer, kept)
        if not is_new:
            return True
        self.train_mode()
        if stage.step == step and (stage.frozen or stage.modes or step):
            trainable, frozen = count_elements(self.model, stage)
            rules = f" ({', '.join(stage.rules)})" if stage.rules else ""
            log.info(f"freezer: iter {step}: {trainable:,} parameters trainable, {frozen:,} frozen{rules}")
            if stage.still:
                log.info(f"freezer: iter {step}: {stage.held_norms()}")
        return True

    def train_mode(self) -> None:
        self.model.train()
        for name in self.stage.still if self.stage else ():
            self.model.get_submodule(name).eval()
        # Each on its own, because a later rule may have released a part of it.
        for name, mode in self.stage.modes.items() if self.stage else ():
            self.model.get_submodule(name).training = mode == "train"
        if self.edits:
            self.edits.trainable.after_train_mode()

    def scheduled(self, step: int) -> dict[str, float]:
        """For the log: the schedules' values, and a policy's momentum."""
        values = {f"schedules/{name}": curve(step) for name, curve in self.values.curves.items()}
        return values | {name: option.at(step) for name, option in self.momenta.items()}

    def rates(self) -> dict[str, float]:
        return {
            f"{rates.name}/{group.name}" if rates.name else group.name: rates.of(number)
            for rates in self.each
            for number, group in enumerate(rates.groups)
        }
