"""A pass as one compiled graph, with or without the update. Each serves one frozen set."""

from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call, grad_and_value
from torch.optim import Optimizer

from runner.config.settings import TrainerSettings
from runner.engine.compiling.shapes import ByShape
from runner.engine.compiling.tracing import forget_graphs, forward_graphs, one_graph, try_eagerly, wants_cuda_graph
from runner.engine.compiling.update_rules import initial_state, rule_for
from runner.engine.empty_pass import is_empty
from runner.engine.passes import weighted
from runner.engine.precision import autocast
from runner.tasks.task_module import TaskModule

Values = dict[str, Tensor]  # what a pass measured, with the task's count under ""
Factors = tuple[Tensor | None, Tensor | None, Tensor | None]  # the samples and share of `weighted`, and fp16's scale


def _loss_and_values(output: Any, factors: Factors) -> tuple[Tensor, Values]:
    (loss, values, count), (samples, share, scale) = output, factors
    if samples is not None and share is not None:
        loss = weighted(loss, samples if count is None else count, share)
    values = values if count is None else values | {"": count}
    return loss if scale is None else loss * scale, {name: torch.as_tensor(value) for name, value in values.items()}


def _unless_empty(gradients: list[Tensor], loss: Tensor, values: Values) -> list[Tensor]:
    if "" not in values:
        return gradients
    empty = is_empty(loss, values[""])
    return [torch.where(empty, 0, gradient) for gradient in gradients]


class _Graph:
    def __init__(
        self, task_module: TaskModule, example: object, device: torch.device, trainer: TrainerSettings
    ) -> None:
        named = {name: parameter for name, parameter in task_module.named_parameters() if parameter.requires_grad}
        self.parameters, precision = list(named.values()), trainer.precision
        memory = try_eagerly(task_module, example, self.parameters, device, precision)
        self.replays = wants_cuda_graph(memory, trainer.cuda_graphs, device)
        weights, buffers = {name: p.detach() for name, p in named.items()}, dict(task_module.named_buffers())
        self.weights, self.static = list(weights.values()), [*weights.values(), *buffers.values()]

        def loss_of(weights: Values, buffers: Values, batch: object, factors: Factors) -> tuple[Tensor, Values]:
            with autocast(device, precision):
                return _loss_and_values(functional_call(task_module, (weights, buffers), (batch,)), factors)

        def gradients(batch: object, factors: Factors) -> tuple[list[Tensor], Values]:
            found, (loss, values) = grad_and_value(loss_of, has_aux=True)(weights, buffers, batch, factors)
            return _unless_empty(list(found.values()), loss, values), values

        self.gradients = gradients

    def kept(self, values: Values) -> Values:
        """A CUDA graph writes its next results over these."""
        return {name: value.clone() for name, value in values.items()} if self.replays else values


class PassGraph(_Graph):
    """The optimizer is not in it, so jobs that differ in their optimizers share the compiled code."""

    def __init__(
        self, task_module: TaskModule, example: object, device: torch.device, trainer: TrainerSettings
    ) -> None:
        super().__init__(task_module, example, device, trainer)
        weights, gradients_of = self.weights, self.gradients

        def laid_out(gradients: list[Tensor]) -> list[Tensor]:
            """Fused optimizers need each gradient laid out as its parameter is."""
            return [torch.empty_like(weight).copy_(g) for weight, g in zip(weights, gradients, strict=True)]

        def run(batch: object, factors: Factors) -> tuple[list[Tensor], Values]:
            with torch.no_grad():  # In here it is traced away, and costs a step nothing.
                gradients, values = gradients_of(batch, factors)
                return laid_out(gradients), values

        def forward(batch: object, factors: Factors) -> tuple[Tensor, Values]:
            with autocast(device, trainer.precision):
                return _loss_and_values(task_module(batch), factors)

        def run_any_shape(batch: object, factors: Factors) -> tuple[list[Tensor], Values]:
            """`torch.func` ties a graph to its sizes, so here autograd joins a forward and a backward graph."""
            loss, values = compiled_forward(batch, factors)
            gradients = _unless_empty(list(torch.autograd.grad(loss, self.parameters)), loss.detach(), values)
            return laid_out(gradients), {name: value.detach() for name, value in values.items()}

        forget_graphs(forward)
        compiled_forward = forward_graphs(forward, fullgraph=True)
        self.run = ByShape(one_graph(run, device, self.static, self.replays), run_any_shape)

    def __call__(self, batch: object, factors: Factors) -> Values:
        """Add the pass's gradients to those in the parameters."""
        gradients, values = self.run(batch, factors)
        earlier: list[Any] = [parameter.grad for parameter in self.parameters]
        if earlier[0] is not None:
            torch._foreach_add_(earlier, gradients)
        else:
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.grad = gradient.clone() if self.replays and factors[1] is not None else gradient
        return self.kept(values)


class StepGraph(_Graph):
    """The pass, clipping and the update. For a small model that saves a tenth of the step."""

    def __init__(
        self,
        task_module: TaskModule,
        example: object,
        device: torch.device,
        trainer: TrainerSettings,
        optimizer: Optimizer,
    ) -> None:
        super().__init__(task_module, example, device, trainer)
        rule, clip, weights, gradients_of = rule_for(optimizer), trainer.clip_grad_norm, self.weights, self.gradients
        assert rule
        self.groups = optimizer.param_groups
        lr = self.lr = torch.zeros(len(self.groups), device=device)  # A tensor, so that a change compiles nothing.
        self.rates: list[float] = []
        numbers = {parameter: number for number, group in enumerate(self.groups) for parameter in group["params"]}
        updates = [(initial_state(optimizer, p), numbers[p], self.groups[numbers[p]]) for p in self.parameters]

        def step(batch: object) -> tuple[Values, Tensor]:
            with torch.no_grad():
                gradients, values = gradients_of(batch, (None, None, None))
                norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum() ** 0.5
                scale = (clip / (norm + 1e-6)).clamp(max=1.0) if clip else 1.0
                for weight, gradient, (state, number, options) in zip(weights, gradients, updates, strict=True):
                    rule(weight, gradient * scale, state, lr[number], options)
            return values, norm

        states = [tensor for state, _, _ in updates for tensor in state.values()]
        self.run = one_graph(step, device, [*self.static, lr, *states], self.replays)

    def __call__(self, batch: object) -> tuple[Values, Tensor]:
        """Returns the gradient's norm too."""
        if (rates := [group["lr"] for group in self.groups]) != self.rates:
            self.rates = rates
            if len(rates) == 1:
                self.lr.fill_(rates[0])
            else:
                self.lr.copy_(torch.tensor(rates), non_blocking=True)
        values, norm = self.run(batch)
        return self.kept(values), norm.clone() if self.replays else norm
