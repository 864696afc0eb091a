"""Noting how a task calls the model, calling it that way again, and finding the layer at which two calls part."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from runner.engine.precision import autocast
from runner.introspection.layer_summary import untouched
from runner.system.devices import device_of
from runner.system.internals import tree_leaves, tree_map_only
from runner.system.seeding import reseed

T = TypeVar("T")
View = Callable[[Tensor], Tensor | None]  # the part of a tensor to compare, if it has one
Trace = list[tuple[str, list[Tensor | None]]]  # places in the order of a pass, each with its tensors
_MOST_CALLS = 8


def tensors_in(value: object) -> list[Tensor]:
    leaves = (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
    return [leaf for leaf in leaves if leaf.layout == torch.strided and not leaf.is_nested and leaf.numel()]


@dataclass
class Call:
    """The task's call of the model, or of one of its parts."""

    model: nn.Module
    layer: nn.Module
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    precision: str = "fp32"

    def __call__(self, seed: int = 0) -> list[Tensor]:
        """Its outputs in eval mode."""
        device, (arguments, keywords) = device_of(self.model), _copied(self.inputs)
        with untouched(self.model), autocast(device, self.precision):
            reseed(seed, device)
            return tensors_in(self.layer(*arguments, **keywords))

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Call":
        return replace(self, inputs=tree_map_only(Tensor, change, self.inputs))

    def traced(self, view: View, seed: int = 0) -> Trace:
        with Layers(self.model).tracing(view) as trace:
            self(seed)
        return trace


class Layers:
    """Follows a pass through the model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.open: list[str] = []  # the layers whose forward is running, outermost first; the model's name is empty

    def title(self, name: str) -> str:
        kind = type(self.model.get_submodule(name)).__name__
        return f"{name} ({kind})" if name else f"{kind}.forward"

    @contextmanager
    def calls(self) -> Iterator[list[Call]]:
        """The first calls that come from outside the model."""
        found: list[Call] = []

        def note(name: str, layer: nn.Module, inputs: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
            is_model = layer is self.model or next(layer.parameters(), None) is not None  # and not a loss or a metric
            if not self.open and is_model and len(found) < _MOST_CALLS:
                found.append(Call(self.model, layer, _copied(inputs)))

        with self._following(note, lambda name, output: None):
            yield found

    @contextmanager
    def tracing(self, view: View) -> Iterator[Trace]:
        trace: Trace = []

        def note(place: str, value: object) -> None:
            parts = (view(tensor.detach()) for tensor in tensors_in(value) if tensor.is_floating_point())
            trace.append((place, [part if part is None else part.clone() for part in parts]))

        def before(name: str, layer: nn.Module, inputs: object) -> None:
            if self.open:
                note(f"in {self.title(self.open[-1])}, before it calls {name}", inputs)

        with self._following(before, lambda name, output: note(f"in {self.title(name)}", output)):
            yield trace

    @contextmanager
    def _following(
        self, before: Callable[[str, nn.Module, Any], None], after: Callable[[str, object], None]
    ) -> Iterator[None]:
        def enter(name: str, layer: nn.Module, *inputs: object) -> None:
            before(name, layer, inputs)
            self.open.append(name)

        def leave(name: str, layer: nn.Module, inputs: object, output: object) -> None:
            del self.open[-1:]
            after(name, output)

        with ExitStack() as hooks:
            for name, layer in self.model.named_modules():
                if not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks.
                    hooks.enter_context(layer.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
                    hooks.enter_context(layer.register_forward_hook(partial(leave, name), always_call=True))
            yield


def gap(one: Tensor | None, other: Tensor | None) -> float:
    """The largest difference, as a share of the largest value. 0 for what rounding may explain."""
    if one is None or other is None or not one.numel():
        return 0.0
    if one.shape != other.shape:
        return 1.0
    first, second = (each.float().nan_to_num(0, 0, 0) for each in (one, other))
    share = float((first - second).abs().max() / torch.maximum(first.abs().max(), second.abs().max()).clamp(min=1e-30))
    is_half = one.is_floating_point() and one.element_size() < 4
    return share if share > (3e-2 if is_half else 1e-4) else 0.0


def first_place(one: Trace, other: Trace, differ: Callable[[Tensor | None, Tensor | None], object] = gap) -> str | None:
    """Where two passes first differ."""
    for (place, tensors), (same_place, others) in zip(one, other, strict=False):
        if place != same_place or any(map(differ, tensors, others)):
            return place
    return None


def _copied(inputs: T) -> T:
    """A model may change its inputs in place."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), inputs)
