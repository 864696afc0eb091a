"""An optimizer that a function of the user's makes from the model, with parameter groups of its own."""

import logging
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.errors import ComponentError, ConfigError, own_frames
from runner.optim.freezer import Stage
from runner.optim.lr_multiplier import ParameterGroup
from runner.optim.optimizer import is_torchs
from runner.system.devices import device_of
from runner.system.seeding import random_state_kept

log = logging.getLogger(__name__)
MakeOptimizer = Callable[[nn.Module], Optimizer]


class OwnGroups:
    """Calls `function` twice: here, to plan the rates, and in `make`, when the model is on its device and sharded.

    The policy gives the rate of the first group, and each other group keeps its ratio to that one.
    """

    def __init__(
        self,
        function: MakeOptimizer,
        model: nn.Module,
        multiplied: list[ParameterGroup],
        freezer: Callable[[nn.Module], list[Stage]],
    ) -> None:
        """`multiplied` are the groups of `lr_multiplier`."""
        self.function, self.stages = function, freezer(model)
        created = flags_of(model)
        thawed = [n for n, flag in created.items() if not flag and any(n not in s.frozen for s in self.stages)]
        # A function that skips frozen parameters must still take those that the freezer thaws later.
        self._flags = created | dict.fromkeys(thawed, True)
        with _flags_set(model, self._flags):
            trial = self._call(model)
            changed = {name: flag for name, flag in flags_of(model).items() if flag != self._flags[name]}
        if changed:  # What the function freezes counts as frozen from the start.
            _set_flags(model, changed)
            self.stages = freezer(model)
        self._names = _names_by_group(trial, model)
        self._check_cover(model, thawed)
        rates = _base_rates(trial)
        self.lr = next(filter(None, rates))
        self._pieces = [
            _cut(own, multiplied) for own in _as_groups(trial, self._names, [rate / self.lr for rate in rates])
        ]
        self.groups = [group for pieces in self._pieces for group in pieces]
        self._check_cuts(trial)
        self._trial = weakref.ref(trial)

    def make(self, model: nn.Module) -> Optimizer:
        """The optimizer, with an entry of `param_groups` for each of `groups`."""
        with _flags_set(model, self._flags):
            optimizer = self._call(model)
        if optimizer is self._trial():
            raise ConfigError(
                "optimizer: the function returns an optimizer that already exists, and may hold the state of an "
                "earlier run. Make a new one inside the function."
            )
        if list(map(set, _names_by_group(optimizer, model))) != list(map(set, self._names)):
            raise ConfigError(
                "optimizer: the function gave other groups when it was called again, with the model on its device. "
                "Choose the parameters by their names, shapes or layers."
            )
        parameters, entries = dict(model.named_parameters()), []
        for entry, names, pieces in zip(optimizer.param_groups, self._names, self._pieces, strict=True):
            labels = dict(zip(names, entry.get("param_names", ()), strict=False))
            for piece in pieces:
                own: dict[str, Any] = {"params": [parameters[name] for name in piece.names]}
                own |= {"param_names": [labels[name] for name in piece.names]} if labels else {}
                entries.append(entry | own if len(pieces) > 1 else entry)
        optimizer.param_groups[:] = entries
        return optimizer

    def _call(self, model: nn.Module) -> Optimizer:
        try:
            with random_state_kept(device_of(model)):
                optimizer = self.function(model)
        except (ValueError, TypeError, AttributeError, AssertionError) as error:
            frames = own_frames(error, str(getattr(self.function, "__module__", "")).partition(".")[0])
            raise ComponentError(
                f"optimizer: the function, called with the model, raised {type(error).__name__}: {error}{frames}"
            ) from error
        if not isinstance(optimizer, Optimizer):
            raise ConfigError(
                f"optimizer: the function returns a {type(optimizer).__name__}. Return one torch.optim.Optimizer. "
                "A scheduler goes in lr_policy, and several optimizers go in `updates`."
            )
        return optimizer

    def _check_cover(self, model: nn.Module, thawed: list[str]) -> None:
        held = {name for names in self._names for name in names}
        trainable = [name for name in self._flags if any(name not in stage.frozen for stage in self.stages)]
        for name in (name for name in thawed if name not in held):
            raise ConfigError(f"freezer unfreezes {name}, which is in none of the optimizer's groups. Add it to one.")
        for stage in (stage for stage in self.stages if held <= stage.frozen):
            raise ConfigError(
                f"optimizer: from step {stage.step} every parameter in its groups is frozen. Add others to them, or "
                "freeze fewer."
            )
        if idle := [name for name in trainable if name not in held]:
            log.warning(
                f"optimizer: {len(idle)} trainable parameters of {type(model).__name__} are in none of its groups, "
                f"such as {', '.join(idle[:3])}. They get no gradient and no update. If that is meant, freeze them."
            )

    def _check_cuts(self, trial: Optimizer) -> None:
        """Another library's optimizer may have made lists that go with its groups."""
        if is_torchs(trial) and not isinstance(trial, torch.optim.LBFGS):
            return
        for first, second, *_ in (pieces for pieces in self._pieces if len(pieces) > 1):
            raise ConfigError(
                f"lr_multiplier gives {first.names[0]} and {second.names[0]} different rules, but they are in one "
                f"group of {type(trial).__name__}, which runner cannot split. Give them groups of their own."
            )


def flags_of(model: nn.Module) -> dict[str, bool]:
    return {name: parameter.requires_grad for name, parameter in model.named_parameters()}


def _set_flags(model: nn.Module, flags: Mapping[str, bool]) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(flags.get(name, parameter.requires_grad))


@contextmanager
def _flags_set(model: nn.Module, flags: Mapping[str, bool]) -> Iterator[None]:
    before = flags_of(model)
    _set_flags(model, flags)
    try:
        yield
    finally:
        _set_flags(model, before)


def _names_by_group(optimizer: Optimizer, model: nn.Module) -> list[list[str]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    for number, group in enumerate(optimizer.param_groups):
        for stray in (parameter for parameter in group["params"] if parameter not in names):
            raise ConfigError(
                f"optimizer: group {number} has a tensor of shape {list(stray.shape)} that is not a parameter of the "
                "model, so it would be neither saved nor kept equal across ranks. Take the parameters from the "
                "function's argument, and put any others in the model."
            )
    return [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]


def _base_rates(optimizer: Optimizer) -> list[float]:
    rates = [math.nan if group.get("lr") is None else float(group["lr"]) for group in optimizer.param_groups]
    if not (all(0 <= rate < math.inf for rate in rates) and any(rates)):
        raise ConfigError(
            f"optimizer: the learning rates of its groups are {[group.get('lr') for group in optimizer.param_groups]}. "
            "lr_policy scales them, so each must be a number of 0 or more, and one must be above 0."
        )
    return rates


def _as_groups(optimizer: Optimizer, names: list[list[str]], ratios: list[float]) -> list[ParameterGroup]:
    entries = optimizer.param_groups
    labels = [entry.get("name") for entry in entries]
    if not all(isinstance(label, str) and labels.count(label) == 1 for label in labels):
        labels = [f"group{number}" for number in range(len(entries))] if entries[1:] else ["default"]
    # A schedule of the weight decay leaves alone the groups that the user has spared.
    decays = [bool(entry.get("weight_decay")) for entry in entries]
    return [
        ParameterGroup(str(label), ratio, decay or not any(decays), own)
        for label, ratio, decay, own in zip(labels, ratios, decays, names, strict=True)
    ]


def _cut(own: ParameterGroup, multiplied: list[ParameterGroup]) -> list[ParameterGroup]:
    """The parts of one of the user's groups that lie in each group of `lr_multiplier`."""
    pieces = []
    for group in multiplied:
        members = set(group.names)
        if names := [name for name in own.names if name in members]:
            label = "/".join(word for word in (own.name, group.name) if word != "default") or "default"
            pieces.append(ParameterGroup(label, own.ratio * group.ratio, own.decay, names))
    return pieces or [own]
