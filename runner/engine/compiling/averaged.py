"""Averaging gradients over ranks with one collective. DDP cannot, as a graph's gradients do not pass its hooks."""

from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runner.distributed import Group
from runner.engine.parallel import Replicated
from runner.engine.unit import Unit

_FEW_BYTES = 2**20  # Gathering these takes fewer round trips than gloo's all-reduce.


class Averaged(Replicated):
    """Each rank may run a pass compiled or eagerly, since nothing is exchanged until `check_gradients`."""

    def __init__(self, unit: Unit, group: Group) -> None:
        super().__init__(unit, find_unused_parameters=False)
        self.group, self.is_first = group, True

    def rewire(self) -> None:
        if self.is_first:  # As DDP does, for weights that no seed decides.
            self.is_first = False
            self._broadcast(list(self.unit.parameters()))
        self.trainable = {name: p for name, p in self.unit.model.named_parameters() if p.requires_grad}
        self.slots = [(layer, name) for layer in self.unit.modules() for name, _ in layer.named_buffers(recurse=False)]
        self.flats: list[Tensor] = []
        self.views: dict[Tensor, Tensor] = {}
        for parameters in _by_type(list(self.trainable.values())):
            sizes = [parameter.numel() for parameter in parameters]
            self.flats.append(parameters[0].new_zeros(sum(sizes)))
            for parameter, piece in zip(parameters, self.flats[-1].split(sizes), strict=True):
                layout = torch.empty_like(parameter, device="meta").stride()
                self.views[parameter] = piece.as_strided(parameter.shape, layout)

    def share_buffers(self) -> None:
        """DDP gives every rank the leader's before a step."""
        if self.slots:
            self._broadcast([getattr(layer, name) for layer, name in self.slots])

    def accumulating(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def check_gradients(self) -> None:
        super().check_gradients()
        gradients: list[Any] = [parameter.grad for parameter in self.views]
        torch._foreach_copy_(list(self.views.values()), gradients)
        for flat in self.flats:
            if flat.is_cpu and flat.nbytes * self.group.size <= _FEW_BYTES:
                torch.mean(self.group.stack(flat), 0, out=flat)
            else:
                self.group.sum(flat.div_(self.group.size))
        for parameter, view in self.views.items():
            parameter.grad = view

    @torch.no_grad()
    def _broadcast(self, tensors: list[Tensor]) -> None:
        for alike in _by_type(tensors):
            flat = torch.cat([tensor.reshape(-1) for tensor in alike])
            dist.broadcast(flat, 0)
            if not self.group.leader:
                pieces = flat.split([tensor.numel() for tensor in alike])
                torch._foreach_copy_(alike, [piece.view(t.shape) for piece, t in zip(pieces, alike, strict=True)])


def _by_type(tensors: list[Tensor]) -> list[list[Tensor]]:
    ordered = sorted(tensors, key=lambda tensor: str(tensor.dtype))
    return [list(alike) for _, alike in groupby(ordered, key=lambda tensor: tensor.dtype)]
