"""The updates of torch's SGD, Adam and AdamW, written so that a compiler can put them in the step's graph.

They read and write the optimizer's own state, so eager and compiled steps can alternate, and share checkpoints.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner.optim.fused import is_plain

Options = dict[str, Any]
State = dict[str, Tensor]
OPTIONS = ("weight_decay", "momentum", "nesterov", "betas", "eps", "decoupled_weight_decay")  # that the rules read


def sgd(parameter: Tensor, gradient: Tensor, state: State, lr: Tensor, options: Options) -> None:
    if options["weight_decay"]:
        gradient = gradient + options["weight_decay"] * parameter
    if momentum := options["momentum"]:
        velocity = state["momentum_buffer"].mul_(momentum).add_(gradient)
        gradient = gradient + momentum * velocity if options["nesterov"] else velocity
    parameter.sub_(lr * gradient)


def adam(parameter: Tensor, gradient: Tensor, state: State, lr: Tensor, options: Options) -> None:
    first, second = options["betas"]
    if options["weight_decay"] and options["decoupled_weight_decay"]:
        parameter.mul_(1 - lr * options["weight_decay"])
    elif options["weight_decay"]:
        gradient = gradient + options["weight_decay"] * parameter
    step = state["step"].add_(1).double()
    mean = state["exp_avg"].lerp_(gradient, 1 - first)
    square = state["exp_avg_sq"].mul_(second).add_((1 - second) * gradient * gradient)
    size, correction = (lr / (1 - first**step)).float(), (1 - second**step).sqrt().float()
    parameter.sub_(size * mean / (square.sqrt() / correction + options["eps"]))


def rule_for(optimizer: Optimizer) -> Callable[..., None] | None:
    if not is_plain(optimizer):
        return None
    return sgd if isinstance(optimizer, torch.optim.SGD) else adam


def initial_state(optimizer: Optimizer, parameter: Tensor) -> State:
    state = optimizer.state[parameter]
    if not state and not isinstance(optimizer, torch.optim.SGD):
        state["step"] = torch.zeros((), device=parameter.device)
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
    return state
