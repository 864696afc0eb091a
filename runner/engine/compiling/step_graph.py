"""The pass, clipping and the update as one graph. For a small model that saves a tenth of the step."""

from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call, grad_and_value
from torch.optim import Optimizer

from runner.config.checks import Auto
from runner.engine.compiling.tracing import one_graph, try_eagerly
from runner.engine.compiling.update_rules import initial_state, rule_for
from runner.engine.step import autocast
from runner.tasks.task_module import TaskModule


class StepGraph:
    """For one frozen set."""

    def __init__(
        self,
        task_module: TaskModule,
        optimizer: Optimizer,
        example: Any,
        device: torch.device,
        precision: str,
        clip: float | None,
        cuda_graphs: bool | Auto,
    ) -> None:
        rule, names = rule_for(optimizer), {parameter: name for name, parameter in task_module.named_parameters()}
        assert rule
        trial = try_eagerly(task_module, example, [p for p in names if p.requires_grad], device, precision)
        self.groups, self.replays = optimizer.param_groups, trial.wants_replay(cuda_graphs, device)
        lr = self.lr = torch.zeros(len(self.groups), device=device)  # A tensor, so that a change compiles nothing.
        self.rates: list[float] = []
        weights, updates, buffers = {}, [], dict(task_module.named_buffers())
        for index, group in enumerate(self.groups):
            for parameter in group["params"]:
                if parameter.requires_grad:
                    weights[names[parameter]] = parameter.detach()
                    updates.append((names[parameter], initial_state(optimizer, parameter), index, group))

        def loss_of(weights: dict[str, Tensor], buffers: dict[str, Tensor], batch: Any) -> Any:
            with autocast(device, precision):
                loss, values, count = functional_call(task_module, (weights, buffers), (batch,))
            extras = values if count is None else values | {"": count}
            return loss, {name: torch.as_tensor(value) for name, value in extras.items()}

        def step(batch: Any) -> Any:
            with torch.no_grad():  # In here it is traced away, and costs a step nothing.
                gradients, (_, values) = grad_and_value(loss_of, has_aux=True)(weights, buffers, batch)
                norm = sum(gradient.square().sum() for gradient in gradients.values()) ** 0.5
                scale = (clip / (norm + 1e-6)).clamp(max=1.0) if clip else 1.0
                for name, state, index, options in updates:
                    rule(weights[name], gradients[name] * scale, state, lr[index], options)
            return values, values.pop("", None), norm

        states = [tensor for _, state, _, _ in updates for tensor in state.values()]
        self.run = one_graph(step, device, [*weights.values(), *buffers.values(), lr, *states], self.replays)

    def __call__(self, batch: Any) -> tuple[dict[str, Any], Any, Tensor]:
        """The values to log, the task's count and the gradient's norm."""
        if (rates := [group["lr"] for group in self.groups]) != self.rates:
            self.rates = rates
            if len(rates) == 1:
                self.lr.fill_(rates[0])
            else:
                self.lr.copy_(torch.tensor(rates), non_blocking=True)
        values, count, norm = self.run(batch)
        if self.replays:  # A CUDA graph writes its next results over these.
            values, norm = {name: value.clone() for name, value in values.items()}, norm.clone()
            count = None if count is None else count.clone()
        return values, count, norm
