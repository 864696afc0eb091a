"""The task and the model as one module, so that DDP and FSDP see all that the task does with the model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.protocols import Evaluator, Task
from runner.tasks.bound_task import BoundTask, bound
from runner.tasks.language_model import LanguageModel
from runner.tasks.means import measure


class TaskModule(nn.Module):
    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model = model
        self.task = bound(task)  # A task that is a module must not become a child.
        self.use(self.task)

    def use(self, task: BoundTask) -> None:
        """Train on `task` from now on, as an update with a task of its own does."""
        self.run_task = task.call
        # It spares a device the kernels of `no_gradient_if_empty`. A subclass may compute its loss another way.
        self.is_finite_when_empty = type(task.source) is LanguageModel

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
        sparse = {layer.weight for layer in sparse_layers(self).values()}  # DDP expects a sparse gradient for these.
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        row = torch.zeros(1, dtype=torch.long, device=trainable[0].device)
        touched = (F.embedding(row, p, sparse=True) if p in sparse else p for p in trainable)
        return torch.stack([tensor.sum().float() for tensor in touched]).sum() * 0


def sparse_layers(model: nn.Module) -> dict[str, nn.Embedding | nn.EmbeddingBag]:
    """The layers whose gradients are sparse, by name."""
    return {n: m for n, m in model.named_modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}
