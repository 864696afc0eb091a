"""What a step consists of: objectives, each with the updates that its gradient feeds. Most runs have one of each."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner.errors import RunError
from runner.optim.fused import direct_step, has_direct_kernel
from runner.optim.optimizer import parameters_of
from runner.parallel.wrappers import Local
from runner.tasks.bound_task import BoundTask
from runner.tensors.sharded import is_sharded


@dataclass
class Update:
    """An optimizer, which moves `parameters` on the steps that are multiples of `every`."""

    optimizer: Optimizer
    parameters: list[Tensor]  # in the order in which clipping adds up their norms
    every: int = 1
    name: str = ""  # under `updates`
    repeats_passes: bool = False  # optimizer.closure: after the passes, `step` gets a closure that runs them again

    def __post_init__(self) -> None:
        self.is_direct = has_direct_kernel(self.optimizer)

    def rewire(self) -> None:
        """Follow the groups that users' code has added."""
        known = set(self.parameters)
        self.parameters = self.parameters + [p for p in parameters_of(self.optimizer) if p not in known]
        self.is_direct = has_direct_kernel(self.optimizer)

    def apply(self, scaler: torch.amp.GradScaler | None) -> None:
        if scaler:
            scaler.step(self.optimizer)
        elif self.is_direct:
            direct_step(self.optimizer)
        else:
            self.optimizer.step()


@dataclass
class Objective:
    """A task's loss, which has forward and backward passes of its own."""

    name: str  # what its values are logged under; empty for the top-level task
    task: BoundTask
    updates: list[Update]
    parallel: Local
    scaler: torch.amp.GradScaler | None
    active: list[Update] = field(default_factory=list)  # those that are not wholly frozen
    others: list[Tensor] = field(default_factory=list)  # trainable, but in none of this objective's optimizers
    frozen: list[Tensor] = field(default_factory=list)  # of its own, without FSDP's shards

    def __post_init__(self) -> None:
        self.parameters = [parameter for update in self.updates for parameter in update.parameters]

    def rewire(self) -> None:
        """Follow a change of the frozen set."""
        for update in self.updates:
            update.rewire()
        self.parameters = [parameter for update in self.updates for parameter in update.parameters]
        self.frozen = [p for p in self.parameters if not (p.requires_grad or is_sharded(p))]
        own = set(self.parameters)
        self.others = [p for p in self.parallel.task_module.parameters() if p.requires_grad and p not in own]
        self.active = [update for update in self.updates if any(p.requires_grad for p in update.parameters)]
        if self.active:
            with self.alone():
                self.parallel.rewire()

    def require_still_frozen(self) -> None:
        """The ranks do not average the gradient of a parameter that was frozen when the step began."""
        if late := {parameter for parameter in self.frozen if parameter.grad is not None}:
            name = next(name for name, p in self.parallel.task_module.model.named_parameters() if p in late)
            raise RunError(
                f"{name} was unfrozen in the middle of a step, so each rank would update it with its own gradient. "
                "Unfreeze it in a callback's after_step, or with a rule of the freezer."
            )

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Give no other parameter a gradient, which saves computing it and tells DDP what to average."""
        for parameter in self.others:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in self.others:
                parameter.requires_grad = True
