"""Calling a module's `training_step`, `validation_step` or `test_step`, and reading what it returns."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from torch import Tensor

from runner.config.checks import signature
from runner.lightning.trainer import Trainer
from runner.system.internals import tree_leaves


def call_step(trainer: Trainer, hook: str, batch: object, index: int, *loader: int) -> Any:
    """As in Lightning, the method may leave out `batch_idx`."""
    method = getattr(trainer.lightning_module, hook)
    takes_index = _takes_index(getattr(method, "__func__", method), hasattr(method, "__func__"))
    return trainer.call(hook, batch, *([index] if takes_index else []), *loader)


def loss_in(output: object) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


def samples_in(batch: object) -> int:
    """The length of the batch's first tensor, which is what Lightning weights a mean by."""
    return next((len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim), 1)


@cache
def _takes_index(function: Any, is_bound: bool) -> bool:
    parameters = list(signature(function).parameters.values())[is_bound:]
    plain = [p for p in parameters if p.kind is not p.VAR_KEYWORD and p.name != "dataloader_idx"]
    return len(plain) > 1 or any(p.kind is p.VAR_POSITIONAL for p in plain)
