"""The model, the task and the backward pass as one graph, which gives the gradients.

The optimizer is not in it, so jobs that differ in its options, or in its kind, share the compiled code.
"""

from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch.func import functional_call, grad_and_value

from runner.config.checks import Auto
from runner.engine.compiling.shapes import ByShape
from runner.engine.compiling.tracing import forward_graphs, one_graph, try_eagerly
from runner.engine.step import autocast
from runner.tasks.task_module import TaskModule


class PassGraph:
    """For one frozen set."""

    def __init__(
        self, task_module: TaskModule, example: Any, device: torch.device, precision: str, cuda_graphs: bool | Auto
    ) -> None:
        named = {name: parameter for name, parameter in task_module.named_parameters() if parameter.requires_grad}
        self.parameters = list(named.values())
        trial = try_eagerly(task_module, example, self.parameters, device, precision)
        self.counts, self.replays = trial.has_count, trial.wants_replay(cuda_graphs, device)
        weights, buffers = {name: p.detach() for name, p in named.items()}, dict(task_module.named_buffers())

        def weighed(output: Any, scale: Tensor | None, share: Tensor | None) -> Any:
            loss, values, count = output
            extras = values if count is None else values | {"": count}
            if share is not None:
                loss = loss * (share if count is None else share * count)
            return loss if scale is None else loss * scale, {k: torch.as_tensor(v) for k, v in extras.items()}

        def finished(gradients: list[Tensor], loss: Tensor, values: dict[str, Tensor]) -> Any:
            if (count := values.pop("", None)) is not None:  # A mean over nothing is NaN, and so is its gradient.
                is_empty = ((count == 0) & ~loss.isfinite()).reshape(())
                gradients = [torch.where(is_empty, 0, gradient) for gradient in gradients]
            # Fused optimizers need each gradient laid out as its parameter is.
            pairs = zip(weights.values(), gradients, strict=True)
            return [torch.empty_like(weight).copy_(gradient) for weight, gradient in pairs], values, count

        def loss_of(weights: dict[str, Tensor], buffers: dict[str, Tensor], batch: Any, scale: Any, share: Any) -> Any:
            with autocast(device, precision):
                return weighed(functional_call(task_module, (weights, buffers), (batch,)), scale, share)

        def run(batch: Any, scale: Tensor | None, share: Tensor | None) -> Any:
            with torch.no_grad():  # In here it is traced away, and costs a step nothing.
                found, (loss, values) = grad_and_value(loss_of, has_aux=True)(weights, buffers, batch, scale, share)
                return finished(list(found.values()), loss, values)

        def forward(batch: Any, scale: Tensor | None, share: Tensor | None) -> Any:
            with autocast(device, precision):
                return weighed(task_module(batch), scale, share)

        def run_any_shape(batch: Any, scale: Tensor | None, share: Tensor | None) -> Any:
            """`torch.func` ties a graph to its sizes, so here autograd joins a forward and a backward graph."""
            loss, values = compiled_forward(batch, scale, share)
            gradients = torch.autograd.grad(loss, self.parameters)
            return finished(list(gradients), loss.detach(), {name: value.detach() for name, value in values.items()})

        torch._dynamo.reset_code(forward.__code__)
        compiled_forward = forward_graphs(forward, fullgraph=True)
        self.run = ByShape(one_graph(run, device, [*weights.values(), *buffers.values()], self.replays), run_any_shape)

    def __call__(self, batch: Any, scale: Tensor | None, share: Tensor | None) -> tuple[dict[str, Any], Any]:
        """Add the gradients of the loss times both factors, and give the values to log and the task's count.

        `share` is for a pass that is a part of its step, and is multiplied by the count.
        """
        gradients, values, count = self.run(batch, scale, share)
        earlier: list[Any] = [parameter.grad for parameter in self.parameters]
        if self.replays:  # A CUDA graph writes its next results over these.
            values = {name: value.clone() for name, value in values.items()}
            count = None if count is None else count.clone()
        if earlier[0] is not None:
            torch._foreach_add_(earlier, gradients)
            return values, count
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient.clone() if self.replays and share is not None else gradient
        return values, count
