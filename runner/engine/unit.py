"""The task and the model as one module, so that DDP and FSDP see all that the task does with the model."""

from typing import Any

import torch
from torch import Tensor, nn

from runner.engine.protocols import Evaluator, Output, Task
from runner.errors import RunError

_RESERVED = frozenset(("iter", "lr", "time", "eta", "mb_qsize", "mem"))


class Unit(nn.Module):
    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model = model
        self.run_task = task.__call__  # A task that is a module must not become a child.

    def forward(self, batch: Any, evaluator: Evaluator | None = None, samples: int = 0) -> Any:
        """The total loss, the values to log and the task's count; or with an evaluator, its update."""
        if evaluator is not None:
            return evaluator.update(self.model, batch, samples)
        if batch is None:
            return self._touch_parameters()
        output = self.run_task(self.model, batch)
        return *measure(output), output.count

    def _touch_parameters(self) -> Tensor:
        """A loss of zero whose gradients arrive last parameter first, much as a real one's do."""
        return torch.stack([p.sum().float() for p in self.parameters() if p.requires_grad]).sum() * 0


def measure(output: Output) -> tuple[Tensor, dict[str, Any]]:
    """The total loss of `output`, and all its values detached, with the total under "loss"."""
    if not isinstance(output, Output) or not output.losses:
        raise RunError(f"The task returned {type(output).__name__} without losses. Return runner.Output(losses).")
    values = {**output.losses, **output.metrics}
    for name, value in values.items():
        if name in _RESERVED:
            raise RunError(f'The task reports "{name}", a name that the log uses itself. Rename it.')
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise RunError(f'The task\'s "{name}" has shape {tuple(value.shape)}. Reduce it to its mean.')
            values[name] = value.detach() if value.requires_grad else value
    total, *others = output.losses.values()
    if "loss" in values and (others or "loss" not in output.losses):
        raise RunError('The task reports "loss" beside other losses, and that names their total. Rename it.')
    if "loss" not in values:
        total = sum(others, total)
        values["loss"] = total.detach()
    return total, values
