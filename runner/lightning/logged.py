"""What a module gives to `self.log`: values for this step, and their means over an epoch and over the ranks."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.errors import RunError
from runner.parallel.group import Group
from runner.tasks.means import RESERVED

_TAKEN = {*RESERVED, "loss", "loss_max", "grad_norm", "grad_norm_max"}
_SPLIT = re.compile(r"^(val|valid|validation|test)[/_]|[/_](val|valid|validation|test)$")
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"mean": torch.add, "sum": torch.add}
_COMBINE |= {"max": torch.maximum, "min": torch.minimum}
_OVER_RANKS: dict[str, Callable[[Iterable[float]], float]] = {"mean": sum, "sum": sum, "max": max, "min": min}


def training_name(name: str) -> str:
    """A logged name as it is, unless runner's own log lines have it."""
    return f"train/{name}" if name in _TAKEN else name


def scoring_names(names: Iterable[str]) -> dict[str, str]:
    """For each logged name, what follows "val/" or "test/" in runner: "loss" for both "val_loss" and "val/loss"."""
    short = {name: _SPLIT.sub("", name, count=1) for name in names}
    found = list(short.values())
    return {name: new if found.count(new) == 1 else name.replace("/", "_") for name, new in short.items()}


class _Total(NamedTuple):
    reduction: str
    value: Tensor  # for a mean, the weighted sum
    weight: float


class Logged:
    """Takes the place of Lightning's result collection, to which `LightningModule.log` hands each checked value."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.samples = 1  # of the present batch; 0 drops what is logged
        self.step: dict[str, Tensor] = {}  # by the name in the log
        self.latest: dict[str, Tensor] = {}  # the same values, also by the names that the module gave
        self.totals: dict[str, _Total] = {}
        self.metrics: dict[str, str] = {}  # where in the module each torchmetrics object is, by its logged name
        self.to_reset: list[str] = []  # the places of those, and of the ones that are logged only at each step
        self.forked: list[str] = []  # the names that are logged both at each step and for the epoch

    def log(
        self,
        hook: str,
        name: str,
        value: Tensor | nn.Module,
        *,
        on_step: bool,
        on_epoch: bool,
        reduce_fx: object,
        batch_size: int | None,
        metric_attribute: str | None,
        **options: object,
    ) -> None:
        if not self.samples:
            return
        is_scoring = "validation" in hook or "test" in hook  # That has no log line for each batch.
        if on_step and on_epoch and name not in self.forked:
            self.forked.append(name)
        now = value if isinstance(value, Tensor) else getattr(value, "_forward_cache", None)
        if on_step and not is_scoring and isinstance(now, Tensor):
            shown = f"{name}_step" if on_epoch else name
            self.step[shown] = self.latest[shown] = self.latest[name] = now.detach()
        if isinstance(value, Tensor):
            if on_epoch or is_scoring:
                self.add(name, _reduction(name, reduce_fx), value, batch_size or self.samples)
            return
        if metric_attribute is None:
            raise RunError(f'self.log("{name}") got a {type(value).__name__}. Give a number, or use self.log_dict.')
        if metric_attribute not in self.to_reset:
            self.to_reset.append(metric_attribute)
        if on_epoch or is_scoring:
            self.metrics[name] = metric_attribute

    def take_step(self) -> dict[str, Tensor]:
        values, self.step = self.step, {}
        return {training_name(name): value for name, value in values.items()}

    def take_epoch(self, group: Group, is_split: bool = True) -> dict[str, float]:
        """The values over all batches and ranks since the last call. Every rank must call this.

        Unless `is_split`, each rank has had all the samples.
        """
        own = {name: (total.reduction, float(total.value), total.weight) for name, total in self.totals.items()}
        shares = group.gather((own, self.metrics))[: None if is_split else 1]
        self.totals, self.metrics, values = {}, {}, {}
        for name in dict.fromkeys(name for totals, _ in shares for name in totals):
            reductions, numbers, weights = zip(*(totals[name] for totals, _ in shares if name in totals), strict=True)
            merged = _OVER_RANKS[reductions[0]](numbers)
            values[name] = merged / sum(weights) if reductions[0] == "mean" else merged
        # A metric merges the ranks' states itself, so a rank that has had no sample must compute it too.
        for name, place in {name: place for _, metrics in shares for name, place in metrics.items()}.items():
            result = self._metric(place).compute()
            if not isinstance(result, Tensor) or result.numel() != 1:
                raise RunError(f'self.log("{name}"): the metric does not compute one number. Log its parts instead.')
            values[name] = float(result)
        return values

    def directions(self) -> dict[str, str]:
        """min or max, for each logged torchmetrics object that says which is better."""
        stated = {name: self._metric(place).higher_is_better for name, place in self.metrics.items()}
        return {name: "max" if higher else "min" for name, higher in stated.items() if higher is not None}

    def reset_metrics(self) -> None:
        while self.to_reset:
            self._metric(self.to_reset.pop()).reset()

    def state_dict(self) -> dict[str, Any]:
        totals = {name: tuple(total) for name, total in self.totals.items()}
        return {"totals": totals, "metrics": self.metrics, "to_reset": self.to_reset, "forked": self.forked}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.totals = {name: _Total(*total) for name, total in state["totals"].items()}
        self.metrics, self.to_reset, self.forked = state["metrics"], state["to_reset"], state["forked"]

    def add(self, name: str, reduction: str, value: Tensor, weight: float) -> None:
        value = value.detach() if value.dtype == torch.float64 else value.detach().float()
        value = value * weight if reduction == "mean" else value
        if old := self.totals.get(name):
            value, weight = _COMBINE[reduction](old.value.to(value.device), value), old.weight + weight
        self.totals[name] = _Total(reduction, value, float(weight))

    def _metric(self, place: str) -> Any:
        return self.module.get_submodule(place)


def mean_over_ranks(value: Tensor | float, group: Group) -> float:
    return math.fsum(group.gather(float(value))) / group.size


def _reduction(name: str, given: object) -> str:
    word = str(getattr(given, "__name__", given)).lower().replace("avg", "mean")
    if word not in _COMBINE:
        raise RunError(f'self.log("{name}", reduce_fx={word}): give mean, sum, min or max.')
    return word
