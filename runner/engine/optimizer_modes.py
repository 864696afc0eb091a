"""Optimizers with `train()` and `eval()`, such as schedule-free ones, which score other weights than they train."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.introspection.members import read
from runner.protocols import OptimizerMembers
from runner.tensors.sharded import local


def has_modes(optimizer: Optimizer) -> bool:
    members = read(OptimizerMembers, optimizer)
    return callable(members.train) and callable(members.eval)


class EvalWeights:
    """It takes the place of an `Ema`: these are the weights that are scored, and that the run ends with."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model = model
        self.modes = [read(OptimizerMembers, optimizer) for optimizer in optimizers]
        self._applied = False
        self.restart()

    def restart(self) -> None:
        for members in self.modes:
            assert members.train
            members.train()

    def update(self) -> None:
        """The optimizers keep the average themselves."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        if self._applied:  # as for `run.weights` in an evaluator
            yield
            return
        with torch.no_grad():
            kept = [local(parameter).clone() for parameter in self.model.parameters()]
        self._applied = True
        for members in self.modes:
            assert members.eval
            members.eval()
        try:
            yield
        finally:
            self._applied = False
            self.restart()
            # Going there and back rounds. The weights must not depend on how often they were scored or saved.
            with torch.no_grad():
                torch._foreach_copy_([local(parameter) for parameter in self.model.parameters()], kept)

    @property
    def average(self) -> dict[str, Tensor]:
        with self.applied():
            named = dict(self.model.named_parameters(remove_duplicate=False))
            return {name: named[name].detach().clone() for name in self.model.state_dict() if name in named}

    def state_dict(self) -> dict[str, Any]:
        return self.average

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """They follow from the optimizers' state. A checkpoint has them for `eval`, which builds no optimizer."""
        self.restart()
