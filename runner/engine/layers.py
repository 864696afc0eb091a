"""Each layer's gradient norm, update and largest output in one step, for `log.layers` and `runner replay`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from runner.engine.objective import Objective
from runner.engine.step import Step
from runner.protocols import Batch
from runner.system.internals import tree_leaves
from runner.tensors.sharded import is_sharded, local

MEASURES = ("grad_norm", "update_ratio", "max_output")


@dataclass
class Layer:
    """A module that has parameters of its own, or no children. What does not apply to it is None."""

    name: str
    grad_norm: float | None = None  # before clipping
    update_ratio: float | None = None  # the norm of the change of its weights, over the norm of its weights
    max_output: float | None = None  # the largest absolute value


class LayerWatch:
    """Every rank makes the same calls."""

    def __init__(self, step: Step) -> None:
        self.step, self.group = step, step.group
        self.modules = {
            name or type(module).__name__.removeprefix("FSDP"): module
            for name, module in step.task_module.model.named_modules()
            if next(module.children(), None) is None or next(module.parameters(recurse=False), None) is not None
        }
        self.layers: list[Layer] = []  # of the step that was watched last, in the order of their first calls

    @contextmanager
    def watching(self, with_passes: bool = True) -> Iterator[None]:
        """Around one step. `with_passes` runs it without compiled code; otherwise only the update is measured."""
        trainable = {
            name: [parameter for parameter in module.parameters(recurse=False) if parameter.requires_grad]
            for name, module in self.modules.items()
        }
        before = {name: [local(p.detach()).clone() for p in own] for name, own in trainable.items()}
        self._outputs: dict[str, Tensor] = {}
        self._gradients: dict[Tensor, Tensor] = {}
        with ExitStack() as stack, self.step.eagerly() if with_passes else nullcontext():
            if with_passes:
                self.step.on_gradients.append(self._note_gradients)
                stack.callback(self.step.on_gradients.remove, self._note_gradients)
                for name, module in self.modules.items():
                    if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                        stack.enter_context(module.register_forward_hook(partial(self._note_output, name)))
            yield
        values = {(name, "output"): largest for name, largest in self._outputs.items()}
        for name, own in trainable.items():
            if own:
                pairs = zip(own, before[name], strict=True)
                values[name, "update"] = _norm([local(parameter.detach()) - old for parameter, old in pairs])
                values[name, "weights"] = _norm(before[name])
            if gradients := [self._gradients[parameter] for parameter in own if parameter in self._gradients]:
                values[name, "gradient"] = _norm(gradients)
        self._merge(values, in_shards=any(map(is_sharded, self.step.parameters)))

    def _note_output(self, name: str, module: nn.Module, inputs: object, output: object) -> None:
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.layout == torch.strided and leaf.numel():
                largest = torch.func.debug_unwrap(leaf).detach().abs().max().float()
                self._outputs[name] = torch.maximum(self._outputs.get(name, largest), largest)

    def _note_gradients(self, objective: Objective) -> None:
        """An optimizer with a closure asks for more gradients, at other weights. The first ones count."""
        for parameter in objective.parameters:
            if (gradient := parameter.grad) is not None and parameter not in self._gradients:
                self._gradients[parameter] = _norm([gradient.coalesce().values() if gradient.is_sparse else gradient])

    def _merge(self, values: dict[tuple[str, str], Tensor], in_shards: bool) -> None:
        numbers = torch.stack([value.to(self.group.device) for value in values.values()]).tolist() if values else []
        ranks = self.group.gather(dict(zip(values, numbers, strict=True)))

        def merged(name: str, kind: str) -> float | None:
            if not (found := [own[name, kind] for own in ranks if (name, kind) in own]):
                return None
            if kind == "output":
                return math.nan if any(map(math.isnan, found)) else max(found)
            return math.hypot(*found) if in_shards else found[0]

        self.layers = []
        for name in dict.fromkeys(name for own in ranks for name, _ in own):
            update, weights = merged(name, "update"), merged(name, "weights")
            ratio = update / weights if update is not None and weights else None
            self.layers.append(Layer(name, merged(name, "gradient"), ratio, merged(name, "output")))


def _norm(tensors: list[Tensor]) -> Tensor:
    wide = (local(tensor).to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors)
    return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(tensor).float() for tensor in wide]))


class LayerLog:
    """`log.layers`: watches the steps that end in a log line."""

    def __init__(self, step: Step, period: int, total_steps: int) -> None:
        self.watch, self.period, self.last = LayerWatch(step), period, total_steps - 1
        step.watchers.append(self._around)

    @contextmanager
    def _around(self, step: int, batch: Batch) -> Iterator[None]:
        self.watch.layers = []
        with self.watch.watching() if step % self.period == 0 or step == self.last else nullcontext():
            yield

    def scalars(self) -> dict[str, float]:
        """Of the latest step, if it was watched."""
        values = ((kind, layer.name, getattr(layer, kind)) for layer in self.watch.layers for kind in MEASURES)
        return {f"layers/{kind}/{name}": value for kind, name, value in values if value is not None}
