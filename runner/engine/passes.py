"""The forward and backward passes over a batch, which leave the gradient of its mean loss in the parameters."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from runner.engine.empty_pass import no_gradient_if_empty
from runner.engine.objective import Objective
from runner.engine.precision import autocast
from runner.parallel.gathering import filler_pass
from runner.parallel.group import Group
from runner.protocols import Batch
from runner.stats.training import Measured, Scalar
from runner.system.internals import is_batch_norm

if TYPE_CHECKING:
    from runner.engine.fitting import Fitting
    from runner.parallel.slices.passes import Slices


def weighted(loss: Tensor, weight: Scalar, share: Scalar) -> Tensor:
    """A pass's mean loss as its part of the batch's mean. Compiled graphs call this too.

    `weight` is the task's count, or else the pass's samples. `share` is what one sample is of the global batch, times
    the ranks that the gradient will be averaged over.
    """
    return loss * (weight * share)


class Passes:
    def __init__(
        self, group: Group, precision: str, slices: "Slices | None" = None, fitting: "Fitting | None" = None
    ) -> None:
        self.group, self.precision, self.slices, self.fitting = group, precision, slices, fitting
        self.task_counts = False  # In the latest pass, the task gave a count.

    def rewire(self) -> None:
        """Follow a change of the frozen set."""
        if self.slices:
            self.slices.rewire()

    def __call__(self, objective: Objective, batch: Batch) -> list[Measured]:
        """The gradients are left averaged over the ranks, and multiplied by fp16's loss scale."""
        parallel, task = objective.parallel, objective.task
        if parallel.task_module.run_task is not task.call:
            parallel.task_module.use(task)
        if self.slices:
            run_pass = partial(self._pass, objective, batch.samples, 1)
            return self.slices.backward(batch, run_pass, objective.parameters, task.source)
        parallel.before_passes()
        if self.fitting:
            measured = self.fitting.passes_over(batch, task, partial(self._accumulate, objective, batch))
        else:
            measured = self._accumulate(objective, batch)
        parallel.check_gradients()
        if self.task_counts and (len(measured) > 1 or self.group.size > 1):
            self._divide_by_count(objective, batch.samples, measured)
        return measured

    def _accumulate(self, objective: Objective, batch: Batch) -> list[Measured]:
        objective.zero_grad()
        *earlier, last = batch.parts
        ranks = self.group.size if earlier or self.group.size > 1 else None
        measured = []
        for part in earlier:
            with objective.parallel.accumulating():
                measured.append(self._pass(objective, batch.samples, ranks, *part))
        return [*measured, self._pass(objective, batch.samples, ranks, *last)]

    def _pass(self, objective: Objective, total: int, ranks: int | None, part: object, samples: int) -> Measured:
        """One pass over `samples` of the batch's `total`. `ranks` average its gradient; None: it is the only pass."""
        task_module, scaler = objective.parallel.task_module, objective.scaler
        with (
            autocast(self.group.device, self.precision),
            nullcontext() if samples > 1 else with_few_samples(task_module.model, samples),
        ):
            loss, values, count = objective.parallel.forward(part)
        weight, self.task_counts = samples if count is None or not samples else count, count is not None
        if ranks and (torch.is_tensor(weight) or weight * ranks != total):
            loss = weighted(loss, weight, ranks / total)
        may_be_empty = not samples or (count is not None and not task_module.is_finite_when_empty)
        with no_gradient_if_empty(loss, weight) if may_be_empty else nullcontext():
            (scaler.scale(loss) if scaler else loss).backward()
        return values, weight

    def _divide_by_count(self, objective: Objective, samples: int, measured: list[Measured]) -> None:
        """The batch's whole count, of tokens for example, is known only after all passes."""
        total = torch.zeros((), device=self.group.device)
        for _, count in measured:
            total += count
        factor = samples / self.group.sum(total).clamp(min=1e-12)
        for parameter in objective.parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)


@contextmanager
def with_few_samples(model: nn.Module, samples: int) -> Iterator[None]:
    """Around a pass of one sample, or of none: a rank without samples runs a filler, to keep in step with the rest."""
    with _running_statistics_for_single_values(model), nullcontext() if samples else filler_pass():
        yield


@contextmanager
def _running_statistics_for_single_values(model: nn.Module) -> Iterator[None]:
    """Batch norm cannot take the statistics of one value, so such a layer uses its running ones."""
    switched = []

    def switch(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and inputs[0].numel() == inputs[0].shape[1]:
            switched.append(layer.eval())

    layers = [m for m in model.modules() if is_batch_norm(m)]
    hooks = [m.register_forward_pre_hook(switch) for m in layers if not isinstance(m, nn.SyncBatchNorm)]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for layer in switched:
            layer.train()
