"""Building an optimizer over parameter groups, and its state by parameter name."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.config.checks import signature
from runner.optim.lr_multiplier import ParameterGroup
from runner.system.devices import backend
from runner.system.internals import tree_map_only
from runner.tensors.sharded import is_sharded, placed_like


def make_optimizer(factory: "partial[Optimizer]", groups: list[ParameterGroup], model: nn.Module) -> Optimizer:
    """An optimizer over every parameter, frozen or not, so that thawing one changes no group."""
    parameters = dict(model.named_parameters())
    entries = [
        {"params": [parameters[name] for name in group.names]} | ({} if group.decay else {"weight_decay": 0.0})
        for group in groups
    ]
    return factory(entries, fused=True) if _can_fuse(factory, model) else factory(entries)


def _can_fuse(factory: "partial[Optimizer]", model: nn.Module) -> bool:
    options = factory.keywords
    if factory.func not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        return False
    # Dampening makes SGD's first update special, which `prepare_state` could not reproduce.
    if {"fused", "foreach"} & options.keys() or options.get("differentiable") or options.get("dampening"):
        return False
    if factory.func is torch.optim.SGD and any(map(is_sharded, model.parameters())):
        return False  # Its fused kernel takes no shards.
    if any(getattr(layer, "sparse", False) is True for layer in model.modules()):
        return False
    return all(p.dtype == torch.float32 and _has_kernels(p.device) for p in model.parameters())


def _has_kernels(device: torch.device) -> bool:
    return device.type != "meta" and backend(device.type).has_fused_optimizers


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def needs_closure(optimizer: Optimizer) -> bool:
    closure = signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def prepare_state(optimizer: Optimizer, kept: Collection[torch.Tensor] = frozenset()) -> None:
    """Drop the state of frozen parameters, except those `kept`, so that none is stale when they thaw."""
    for group in optimizer.param_groups:
        # Fused SGD cannot start some momentum buffers later than others. Zeros give the same first update.
        zeros = isinstance(optimizer, torch.optim.SGD) and group["fused"] and group["momentum"]
        zeros = zeros and not group["dampening"]
        for parameter in group["params"]:
            if parameter.requires_grad:
                if zeros and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
            elif (
                parameter in optimizer.state and parameter not in kept and not isinstance(optimizer, torch.optim.LBFGS)
            ):
                del optimizer.state[parameter]


class OptimizerState:
    """The optimizer's memory without its options, which always come from the config."""

    def __init__(self, optimizer: Optimizer, model: nn.Module) -> None:
        self.optimizer = optimizer
        self.parameters = dict(model.named_parameters())

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state
        return {
            "state": {name: state[p] for name, p in self.parameters.items() if p in state},
            "groups": [{k: v for k, v in group.items() if self.is_memory(k)} for group in self.optimizer.param_groups],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if len(saved["groups"]) == len(self.optimizer.param_groups):
            for group, memory in zip(self.optimizer.param_groups, saved["groups"], strict=True):
                group.update(tree_map_only(torch.Tensor, torch.Tensor.detach, memory))
        states = saved["state"]
        load_states(self.optimizer, {p: states[name] for name, p in self.parameters.items() if name in states})

    def is_memory(self, key: str) -> bool:
        """Whether a third-party optimizer keeps this in its groups for itself: it is no argument of its class."""
        arguments = signature(type(self.optimizer)).parameters
        return not is_torchs(self.optimizer) and key not in (*arguments, "params", "lr")


def load_states(optimizer: Optimizer, states: Mapping[torch.Tensor, dict[str, Any]]) -> None:
    """Give it the stored state of its parameters, through its own `load_state_dict`."""
    packed = optimizer.state_dict()
    packed["state"] = {
        index: {key: value if key == "step" else placed_like(value, p) for key, value in states[p].items()}
        for index, p in enumerate(parameters_of(optimizer))
        if p in states
    }
    # What has no parameter's shape may still be in its file. Detaching reads it.
    optimizer.load_state_dict(tree_map_only(torch.Tensor, torch.Tensor.detach, packed))
