"""Learning-rate policies. A policy is any callable from the step to the rate."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

from runner.config.checks import Count, Mode, NonNegative, Positive, Share, Whole
from runner.config.clock import Clock
from runner.errors import ConfigError
from runner.optim import curves

_LOWEST_PEAK = 0.9


@dataclass(kw_only=True)
class WarmedUp:
    """A policy whose `rate` is multiplied by a warm-up factor during the first steps."""

    clock: Clock
    warmup_steps: Whole | None = None
    warmup_epochs: NonNegative | None = None
    warmup_share: Share = 0.0
    warmup_factor: Share = 0.1
    warmup_method: Literal["linear", "constant"] = "linear"

    def __post_init__(self) -> None:
        given = self.clock.either(
            self.warmup_steps, self.warmup_epochs, "lr_policy.warmup_steps and lr_policy.warmup_epochs"
        )
        self.warmup = round(self.warmup_share * self.clock.total_steps) if given is None else given

    def __call__(self, step: int) -> float:
        if step >= self.warmup:
            return self.rate(step)
        return self.rate(step) * curves.CURVES[self.warmup_method](self.warmup_factor, 1, step / self.warmup)

    def rate(self, step: int) -> float:
        raise NotImplementedError

    def concerns(self) -> list[str]:
        """What is allowed but probably not meant."""
        total = self.clock.total_steps
        if self.warmup >= total:
            return [f"lr_policy: the warm-up ({self.warmup} steps) does not end within the run ({total})."]
        return []


@dataclass(kw_only=True)
class Constant(WarmedUp):
    lr: NonNegative

    def rate(self, step: int) -> float:
        return self.lr


@dataclass(kw_only=True)
class Decaying(WarmedUp):
    """A curve down from `lr`. It begins at step 0, under the warm-up, or with `warmup_first` where that ends."""

    lr: NonNegative
    warmup_first: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.curve_start = self.warmup if self.warmup_first else 0
        self.curve_steps = max(self.clock.total_steps - self.curve_start, 1)

    def elapsed(self, step: int) -> int:
        return max(step - self.curve_start, 0)

    def concerns(self) -> list[str]:
        if self.warmup_first and not self.warmup:
            return ["lr_policy.warmup_first has no effect without a warm-up. Set lr_policy.warmup_epochs."]
        if (found := super().concerns()) or not (self.warmup and self.lr):
            return found
        steps = (*range(0, self.warmup, max(self.warmup // 1000, 1)), self.warmup)
        if (peak := max(map(self, steps)) / self.lr) >= _LOWEST_PEAK:
            return []
        return [
            f"lr_policy: the learning rate peaks at {math.floor(peak * 100)}% of optimizer.lr, because the curve "
            f"falls during the warm-up ({self.warmup} steps). lr_policy.warmup_first=true starts the curve after it."
        ]


@dataclass(kw_only=True)
class Linear(Decaying):
    min_lr: NonNegative = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_lr > self.lr:
            raise ConfigError(f"lr_policy.min_lr: {self.min_lr} is above optimizer.lr ({self.lr}). Lower it.")

    def rate(self, step: int) -> float:
        return curves.linear(self.lr, self.min_lr, self.elapsed(step) / self.curve_steps)


@dataclass(kw_only=True)
class Cosine(Linear):
    def rate(self, step: int) -> float:
        return curves.cosine(self.lr, self.min_lr, self.elapsed(step) / self.curve_steps)


@dataclass(kw_only=True)
class WarmupStableDecay(WarmedUp):
    """Until the cooldown the rate does not depend on the run's length, if the warm-up does not."""

    lr: NonNegative
    min_lr: NonNegative = 0.0
    cooldown_steps: Whole | None = None
    cooldown_epochs: NonNegative | None = None
    cooldown_share: Share = 0.2
    cooldown_method: Literal["linear", "cosine", "sqrt"] = "linear"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_lr > self.lr:
            raise ConfigError(f"lr_policy.min_lr: {self.min_lr} is above optimizer.lr ({self.lr}). Lower it.")
        given = self.clock.either(
            self.cooldown_steps, self.cooldown_epochs, "lr_policy.cooldown_steps and lr_policy.cooldown_epochs"
        )
        self.cooldown = round(self.cooldown_share * self.clock.total_steps) if given is None else given
        self.cooldown_start = self.clock.total_steps - self.cooldown

    def rate(self, step: int) -> float:
        if step <= self.cooldown_start:
            return self.lr
        progress = (step - self.cooldown_start) / self.cooldown
        if self.cooldown_method == "sqrt":
            return curves.linear(self.lr, self.min_lr, math.sqrt(progress))
        return curves.CURVES[self.cooldown_method](self.lr, self.min_lr, progress)

    def concerns(self) -> list[str]:
        if (found := super().concerns()) or self.warmup <= self.cooldown_start:
            return found
        return [
            f"lr_policy: the warm-up ({self.warmup} steps) and the cooldown ({self.cooldown}) are longer than the run "
            f"({self.clock.total_steps}), so the learning rate never reaches optimizer.lr. Shorten one."
        ]


@dataclass(kw_only=True)
class Exponential(Decaying):
    gamma: Positive = 0.01

    def rate(self, step: int) -> float:
        return self.lr * self.gamma ** (self.elapsed(step) / self.curve_steps)


@dataclass(kw_only=True)
class Step(Decaying):
    step_size: Count | None = None
    step_size_epochs: Positive | None = None
    gamma: Positive = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.clock.either(
            self.step_size, self.step_size_epochs, "lr_policy.step_size and lr_policy.step_size_epochs"
        )
        self.period = math.ceil(self.curve_steps / 3) if given is None else max(given, 1)

    def rate(self, step: int) -> float:
        return self.lr * self.gamma ** (self.elapsed(step) // self.period)


@dataclass(kw_only=True)
class MultiStep(Decaying):
    milestones: Sequence[Whole] | None = None
    milestone_epochs: Sequence[NonNegative] | None = None
    gamma: Positive = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        given = _marks(self.clock, milestones=self.milestones, milestone_epochs=self.milestone_epochs)
        usual = [math.ceil(self.curve_steps * ninths / 9) for ninths in (6, 8)]
        self.marks = [self.curve_start + mark for mark in (usual if given is None else given)]

    def rate(self, step: int) -> float:
        return self.lr * self.gamma ** bisect_right(self.marks, step)

    def concerns(self) -> list[str]:
        return super().concerns() + _unreached(self.marks, self.clock)


@dataclass(kw_only=True)
class StepsWithLrs(WarmedUp):
    lrs: Sequence[NonNegative]
    steps: Sequence[Whole] | None = None
    epochs: Sequence[NonNegative] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.marks = _marks(self.clock, steps=self.steps, epochs=self.epochs) or []
        if len(self.marks) != len(self.lrs) or self.marks[:1] != [0]:
            raise ConfigError(
                f"lr_policy.steps: {self.marks} does not fit lr_policy.lrs {list(self.lrs)}. Give one step (or epoch) "
                "for each learning rate, beginning with 0."
            )

    def rate(self, step: int) -> float:
        return self.lrs[bisect_right(self.marks, step) - 1]

    def concerns(self) -> list[str]:
        return super().concerns() + _unreached(self.marks, self.clock)


@dataclass(kw_only=True)
class Plateau(WarmedUp):
    """Lowers the rate when a validation metric stops improving, by the rule of torch's ReduceLROnPlateau."""

    lr: NonNegative
    metric: str | None = None
    mode: Mode | None = None
    gamma: Share = 0.1
    patience: Whole = 2
    threshold: NonNegative = 1e-4
    cooldown: Whole = 0
    min_lr: NonNegative = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.best: float | None = None
        self.drops = self.waited = self.cooling = 0

    def rate(self, step: int) -> float:
        return max(self.lr * self.gamma**self.drops, self.min_lr)

    def observe(self, value: float) -> None:
        """Take one validation's value of `metric`."""
        gain = math.inf if self.best is None else (value - self.best) * (1 if self.mode == "max" else -1)
        if math.isfinite(value) and gain > self.threshold * abs(self.best or 0):
            self.best, self.waited = value, 0
        else:
            self.waited += 1
        if self.cooling:
            self.cooling, self.waited = self.cooling - 1, 0
        if self.waited > self.patience:
            self.drops, self.cooling, self.waited = self.drops + 1, self.cooldown, 0

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("best", "drops", "waited", "cooling")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _marks(clock: Clock, **lists: Sequence[Any] | None) -> list[int] | None:
    """Rising steps, from whichever of two lists is set: the first in steps, the second in epochs."""
    (step_key, steps), (epoch_key, epochs) = lists.items()
    if steps is not None and epochs is not None:
        raise ConfigError(f"lr_policy.{step_key} and lr_policy.{epoch_key} are both set. Set one to null.")
    key, values = (step_key, steps) if epochs is None else (epoch_key, epochs)
    if values is None:
        return None
    for index, (before, after) in enumerate(pairwise(values), 1):
        if after <= before:
            raise ConfigError(
                f"lr_policy.{key}[{index}]: {after} does not come after {before}. List them in rising order."
            )
    return list(values) if epochs is None else [clock.steps(epoch) for epoch in values]


def _unreached(marks: list[int], clock: Clock) -> list[str]:
    late = [mark for mark in marks if mark >= clock.total_steps]
    return [f"lr_policy: the run has {clock.total_steps} steps and never reaches {late}."] if late else []
