"""Compiling only the model, where the task and the backward pass cannot be in its graph."""

import logging
from typing import Any

import torch
import torch._dynamo
from torch import nn

from runner.engine.compiling.shapes import ByShape
from runner.engine.compiling.tracing import forward_graphs

log = logging.getLogger(__name__)
_MOST_GRAPHS = 64  # each size of pass for each frozen set


def compile_for_updates(model: nn.Module, in_parts: bool) -> None:
    """`in_parts`: some tasks are an update's own, and those call the model's children rather than the model."""
    children = [child for child in model.children() if next(child.parameters(), None) is not None]
    what = "each child of the model" if in_parts and children else "the model"
    log.info(f"Compiling {what} alone, not the whole step: it has several updates.")
    for module in children if in_parts and children else [model]:
        compile_for_training(module)


def compile_for_training(model: nn.Module) -> None:
    """Validation stays eager, so that it gives what `runner eval` gives."""
    eager = model.forward
    compiled = ByShape(forward_graphs(eager, dynamic=False), forward_graphs(eager))

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not model.training:
            return eager(*args, **kwargs)
        with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
            return compiled(*args, **kwargs)

    model.forward = forward
