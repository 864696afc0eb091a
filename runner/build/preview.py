"""What a run shows of its model before training: the summary, a few inputs and the graph."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from runner.build.probe import Probe
from runner.layer_summary import untouched
from runner.stats.reporter import Tracker

_PICTURES = 8


class Preview:
    def __init__(self, probe: Probe) -> None:
        self.model = probe.model
        self.summary = probe.summary()
        self.call = None if self.summary.note else probe.model_inputs()

    def show(self, tracker: Tracker, graph: bool) -> None:
        if self.call is None:
            return
        arguments, keywords = self.call
        if tracker.has("images") and (pictures := _pictures(arguments)):
            tracker.call("images", 0, "inputs", pictures)
        if graph and arguments and not keywords:
            with untouched(self.model):
                tracker.call("graph", self.model, arguments)


def _pictures(arguments: Any) -> list[torch.Tensor]:
    """The first few images among a model's arguments, each stretched to the range of a byte."""
    first: Any = arguments[0] if arguments else None
    images = list(first[:_PICTURES]) if getattr(first, "ndim", 0) == 4 else tree_leaves(first)[:_PICTURES]
    if isinstance(first, torch.Tensor) and first.ndim != 4:
        return []
    images = [x.float().cpu() for x in images if getattr(x, "ndim", 0) == 3 and len(x) in (1, 3)]
    return [((x - x.min()) / (x.max() - x.min()).clamp(min=1e-12) * 255).byte().expand(3, -1, -1) for x in images]
