"""A step of several updates, each with an optimizer of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.engine.step import TrainStep, gradient_norm, new_scaler, step_optimizer
from runner.optim.fused import has_direct_kernel
from runner.parallel.group import Group
from runner.parallel.wrappers import Local
from runner.protocols import Batch
from runner.stats.training import Measured
from runner.tasks.bound_task import BoundTask
from runner.tensors.sharded import whole


@dataclass
class Update:
    name: str
    optimizer: Optimizer
    every: int

    def __post_init__(self) -> None:
        self.parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.is_direct = has_direct_kernel(self.optimizer)
        self.is_frozen = False


@dataclass
class Pass:
    """A forward and a backward pass, and the updates that its gradients feed."""

    name: str  # what its values are logged under; empty for the top-level task's
    task: BoundTask
    updates: list[Update]
    parallel: Local
    scaler: torch.amp.GradScaler | None = None
    others: list[Tensor] = field(default_factory=list)  # trainable, but not by this pass

    def __post_init__(self) -> None:
        self.parameters = [parameter for update in self.updates for parameter in update.parameters]

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Nothing else gets a gradient, which saves computing it and tells DDP what to average."""
        for parameter in self.others:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in self.others:
                parameter.requires_grad = True


class Updates(TrainStep):
    def __init__(
        self, passes: Sequence[Pass], group: Group, seed: int, precision: str, clip_grad_norm: float | None
    ) -> None:
        super().__init__(passes[0].parallel, passes[0].updates[0].optimizer, group, seed, precision, clip_grad_norm)
        self.passes, self.scaler = passes, None
        for each in passes:
            each.scaler = new_scaler(group, precision)
        self.wants_run = self.wants_run or any(each.task.wants_run for each in passes)

    def rewire(self) -> None:
        if self.slices:
            self.slices.rewire()
        for each in self.passes:
            own = set(each.parameters)
            each.others = [p for p in self.parameters if p.requires_grad and p not in own]
            for update in each.updates:
                update.is_frozen = not any(parameter.requires_grad for parameter in update.parameters)
            if not all(update.is_frozen for update in each.updates):
                with each.alone():
                    each.parallel.rewire()

    def __call__(self, step: int, batch: Batch) -> list[Measured]:
        self.step = step
        return super().__call__(step, batch)

    def update(self, batch: Batch) -> list[Measured]:
        measured: list[Measured] = [({}, 0)]  # A step on which none is due has not been left out.
        norms: list[Tensor] = []
        for parameter in self.parameters:
            parameter.grad = None
        self.norm = None
        for each in self.passes:
            if due := [update for update in each.updates if self.step % update.every == 0 and not update.is_frozen]:
                if (found := self._run(each, due, batch, norms)) is None:
                    return []
                prefix = f"{each.name}/" if each.name else ""
                measured += [({prefix + name: value for name, value in values.items()}, n) for values, n in found]
        if self.guard:
            self.guard.step_taken()
        if norms:
            self.norm = torch.linalg.vector_norm(torch.stack(norms))
        return measured

    def _run(self, each: Pass, due: list[Update], batch: Batch, norms: list[Tensor]) -> list[Measured] | None:
        scaler = each.scaler
        each.parallel.task_module.use(each.task)
        if self.guard:
            self.guard.before_passes()
        with each.alone():
            found = self._backward(batch, each.parallel, each.parameters, scaler, each.task)
        for update in due:
            if scaler:
                scaler.unscale_(update.optimizer)
            if self.clip:
                norms.append(whole(nn.utils.clip_grad_norm_(update.parameters, self.clip)))
        norm = None if scaler else partial(gradient_norm, each.parameters)
        if self.guard and self.guard.rejects(found, batch.samples, norm, each.name):
            if scaler:
                scaler.update(scaler.get_scale())
            return None
        for update in due:
            step_optimizer(update.optimizer, scaler, update.is_direct)
        if scaler:
            scaler.update()
        return found
