"""What a run shows of its model before training: the summary, a few inputs and the graph."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from runner.assembly.trials.probe import Probe
from runner.introspection.layer_summary import untouched
from runner.stats.reporter import Tracker
from runner.system.internals import tree_leaves

_PICTURES = 8


class Preview:
    def __init__(self, probe: Probe) -> None:
        self.model = probe.model
        self.summary = probe.summary()
        self.call = None if self.summary.note else probe.model_inputs()
        run = probe.task.run
        self.needs_others = bool(self.call and run and run.group.size > 1 and (probe.sharded or self._communicates()))

    def show(self, tracker: Tracker, graph: bool) -> None:
        if self.call is None:
            return
        arguments, keywords = self.call
        if tracker.has("images") and (pictures := _pictures(arguments)):
            tracker.show_samples(0, "inputs", pictures)
        if graph and arguments and not keywords and not self.needs_others:
            with untouched(self.model):
                tracker.call("graph", self.model, arguments)

    def _communicates(self) -> bool:
        """Whether the model talks to other ranks. The logger, which only rank 0 has, then cannot trace it."""
        assert self.call
        with untouched(self.model), _Collectives() as collectives, suppress(Exception):
            self.model(*self.call[0], **self.call[1])
        return collectives.seen


class _Collectives(TorchFunctionMode):
    seen = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.seen = self.seen or str(getattr(function, "__module__", "")).startswith("torch.distributed")
        return function(*args, **(kwargs or {}))


def _pictures(arguments: tuple[object, ...]) -> list[torch.Tensor]:
    """The first few images among a model's arguments, each stretched to the range of a byte."""
    first: Any = arguments[0] if arguments else None
    images = list(first[:_PICTURES]) if getattr(first, "ndim", 0) == 4 else tree_leaves(first)[:_PICTURES]
    if isinstance(first, torch.Tensor) and first.ndim != 4:
        return []
    images = [x.float().cpu() for x in images if getattr(x, "ndim", 0) == 3 and len(x) in (1, 3)]
    return [((x - x.min()) / (x.max() - x.min()).clamp(min=1e-12) * 255).byte().expand(3, -1, -1) for x in images]
