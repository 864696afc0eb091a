"""Averaging gradients over ranks after all passes, where DDP's exchange during the backward pass will not do.

A compiled graph's gradients do not pass DDP's hooks. Under `trainer.accumulate=auto`, a rank may run out of memory
in the middle of a pass.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from runner.parallel.group import Group, buckets
from runner.parallel.wrappers import Local, Replicated
from runner.tasks.task_module import TaskModule

_FEW_BYTES = 2**20  # Gathering these takes fewer round trips than gloo's all-reduce.


class Averaged(Replicated):
    """No gradient is exchanged until `check_gradients`."""

    def __init__(self, task_module: TaskModule, group: Group, find_unused_parameters: bool = False) -> None:
        super().__init__(task_module, find_unused_parameters)
        self.group, self.is_first = group, True

    def another(self) -> Local:
        return Averaged(self.task_module, self.group, self.find_unused_parameters)

    def rewire(self) -> None:
        if self.is_first:  # As DDP does, for weights that no seed decides.
            self.is_first = False
            self.group.broadcast(self.task_module.parameters())
        self.trainable = {name: p for name, p in self.task_module.model.named_parameters() if p.requires_grad}
        self.slots = [
            (layer, name) for layer in self.task_module.modules() for name, _ in layer.named_buffers(recurse=False)
        ]

    def before_passes(self) -> None:
        """DDP gives every rank the leader's buffers before a step."""
        self.group.broadcast(getattr(layer, name) for layer, name in self.slots)

    def accumulating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def check_gradients(self) -> None:
        super().check_gradients()
        parameters = list(self.trainable.values())
        if self.find_unused_parameters:
            used = zip(*self.group.gather([p.grad is not None for p in parameters]), strict=True)
            parameters = [parameter for parameter, by_rank in zip(parameters, used, strict=True) if any(by_rank)]
        for bucket in buckets(parameters):
            self._average(bucket)

    def _average(self, parameters: list[Tensor]) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        flat = parameters[0].new_zeros(sum(sizes))
        for parameter, piece in zip(parameters, flat.split(sizes), strict=True):
            # Fused optimizers need each gradient laid out as its parameter is.
            view = piece.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            parameter.grad = view if parameter.grad is None else view.copy_(parameter.grad)
        if flat.is_cpu and flat.nbytes * self.group.size <= _FEW_BYTES:
            torch.mean(self.group.stack(flat), 0, out=flat)
        else:
            self.group.sum(flat.div_(self.group.size))
