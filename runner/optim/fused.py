"""Calling the fused kernel of torch's SGD, Adam and AdamW directly.

For a small model, `optimizer.step()` spends several times as long in Python as in that kernel. The result is the same.
The kernels and the lists of hooks are private to torch. Where one of those names is gone, we call `step()`.
"""

import torch
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer

from runner.tensors.sharded import is_sharded


def has_direct_kernel(optimizer: Optimizer) -> bool:
    private = {
        torch: ("_fused_sgd_", "_fused_adam_", "_fused_adamw_"),
        torch_optimizer: ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"),
        optimizer: ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
    }
    return is_plain(optimizer) and all(hasattr(owner, name) for owner, names in private.items() for name in names)


def is_plain(optimizer: Optimizer) -> bool:
    """Whether it is torch's own fused SGD, Adam or AdamW, with no option that changes the form of the update."""
    if type(optimizer) not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        return False
    return all(
        group["fused"]
        and not any(group.get(option) for option in ("dampening", "amsgrad", "maximize"))
        and not any(map(is_sharded, group["params"][:1]))
        for group in optimizer.param_groups
    )


def direct_step(optimizer: Optimizer) -> None:
    """`optimizer.step()`, for one that `has_direct_kernel`. With hooks, or without state yet, it calls that."""
    hooks = (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or torch_optimizer._global_optimizer_pre_hooks
        or torch_optimizer._global_optimizer_post_hooks
    )
    is_sgd, work = type(optimizer) is torch.optim.SGD, []
    for group in optimizer.param_groups:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [] if is_sgd and not group["momentum"] else [optimizer.state[p] for p in parameters]
        if hooks or not all(states):  # `step` also creates the state of a parameter that has none yet.
            optimizer.step()
            return
        if parameters:
            work.append((group, parameters, [parameter.grad for parameter in parameters], states))
    with torch.no_grad():
        for group, parameters, gradients, states in work:
            options = {"lr": group["lr"], "weight_decay": group["weight_decay"], "maximize": False}
            if is_sgd:
                buffers = [state["momentum_buffer"] for state in states]
                options |= {"momentum": group["momentum"], "nesterov": group["nesterov"], "dampening": 0.0}
                torch._fused_sgd_(parameters, gradients, buffers, is_first_step=False, **options)
                continue
            means, squares, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
            options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "eps": group["eps"], "amsgrad": False}
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            torch._foreach_add_(steps, 1)
            kernel(parameters, gradients, means, squares, [], steps, **options)
