"""Compiling only the model, where the task and the backward pass cannot be in its graph."""

from typing import Any

from torch import nn

from runner.engine.compiling.shapes import ByShape
from runner.engine.compiling.tracing import allowing_graphs, forward_graphs

_MOST_GRAPHS = 64  # each size of pass for each frozen set


def compile_for_training(model: nn.Module) -> ByShape:
    """Validation stays eager, so that it gives what `runner eval` gives."""
    eager = model.forward
    compiled = ByShape(forward_graphs(eager, dynamic=False), forward_graphs(eager))

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not model.training:
            return eager(*args, **kwargs)
        with allowing_graphs(_MOST_GRAPHS):
            return compiled(*args, **kwargs)

    model.forward = forward
    return compiled
