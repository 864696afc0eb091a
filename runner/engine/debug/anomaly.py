"""`debug=anomaly`: stopping at the first NaN, with the name of the layer that made it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, is_dataclass
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from runner.errors import RunError
from runner.tensors.sharded import local

_WATCHED = "runner.anomaly"  # the mark on an autograd node that has our hook


@contextmanager
def watch_for_nan(task_module: nn.Module, step: Callable[[], int], backward: bool) -> Iterator[None]:
    """Raise RunError at the first NaN in a call of `task_module`, and with `backward` in the gradients of that call.

    Leave `backward` off under a gradient scaler, whose overflows are no fault.
    """
    model = task_module.get_submodule("model")
    watch = _Watch(model, step, backward)
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Compiled code would pass over the hooks.
        stack.callback(watch.close)
        stack.enter_context(task_module.register_forward_pre_hook(watch.before_task, with_kwargs=True))
        stack.enter_context(task_module.register_forward_hook(watch.after_task, prepend=True, always_call=True))
        for name, layer in model.named_modules():
            if isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks, and counts as its caller's code.
                continue
            before = partial(watch.before_layer, _title(name, layer))
            stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            # Ahead of FSDP's hook, so that every rank still has the layer's whole weights.
            stack.enter_context(layer.register_forward_hook(watch.after_layer, prepend=True, always_call=True))
        yield


@dataclass
class _Call:
    """A forward pass that has begun and not ended."""

    module: nn.Module
    title: str
    inf: str | None  # where it was handed an infinity, which is no fault but the usual source of a NaN
    last: str | None = None  # the latest layer that it called


class _Watch:
    def __init__(self, model: nn.Module, step: Callable[[], int], backward: bool) -> None:
        self.model, self.step, self.backward = model, step, backward
        self.calls: list[_Call] = []  # Empty outside the task_module, as when a callback calls the model.
        self.training = False
        self.inf_gradient: tuple[int, str] | None = None  # the step and the maker of the latest one

    def close(self) -> None:
        self.backward = False  # A graph may outlive us, and its hooks with it.

    def before_task(self, task_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(("batch", "evaluator"), args, strict=False)) | kwargs
        self.calls.clear()
        if (batch := given.get("batch")) is None:
            return
        for path, tensor in _tensors(batch, "batch"):
            if _holds(torch.isnan, tensor):
                self._fail(f"it is already in the batch, in {path}. Check the data set and its transforms.")
        self.training = given.get("evaluator") is None
        title = "the task" if self.training else "the evaluator"
        self.calls.append(_Call(task_module, title, "The batch" if _holds(torch.isinf, batch) else None))

    def after_task(self, task_module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        calls, self.calls = self.calls, []
        if not calls or not self.training or output is None:
            return
        loss, values = output[:2]
        if _holds(torch.isnan, loss):  # A metric may be NaN, as the precision of no predictions is.
            names = [name for name, value in values.items() if name != "loss" and _holds(torch.isnan, value)]
            self._blame(calls[0], f"the task's loss made it{' (' + ', '.join(names) + ')' if names else ''}")
        self._tag(loss, "the task's loss")

    def before_layer(self, title: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.calls:
            return
        caller, inputs = self.calls[-1], (args, kwargs)
        if _holds(torch.isnan, inputs):
            after = f"after {caller.last} and " if caller.last else ""
            self._blame(caller, f"{caller.title} made it in its own code, {after}before {title}")
        self._tag(inputs, caller.title)
        self.calls.append(_Call(layer, title, "Its input" if _holds(torch.isinf, inputs) else None))

    def after_layer(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not self.calls or self.calls[-1].module is not layer:
            return
        call = self.calls.pop()
        if _holds(torch.isnan, output):
            where = f"its own code, after {call.last}" if call.last else "its forward pass"
            self._blame(call, f"{call.title} made it in {where}")
        self._tag(output, call.title)
        self.calls[-1].last = call.title
        if _holds(torch.isinf, output):
            self.calls[-1].inf = f"The output of {call.title}"

    def _blame(self, call: _Call, cause: str) -> NoReturn:
        """Fail with `cause`, unless the weights explain the NaN. Code may use those of a layer without calling it."""
        within = set(call.module.modules())
        for name, layer in self.model.named_modules():
            own = chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False))
            for key, tensor in own if layer in within else ():
                if not nn.parameter.is_lazy(tensor) and _holds(torch.isnan, tensor):
                    self._fail(f'it is in the weights of {_title(name, layer)}, in "{key}".{self._inf_source()}')
        self._fail(f"{cause}.{f' {call.inf} held inf.' if call.inf else ''}")

    def _tag(self, value: object, title: str) -> None:
        """Watch the autograd nodes behind `value` that have no owner yet, as `title`'s.

        A module's full backward hook would refuse in-place operations, and cannot see a parent's own code.
        """
        nodes: list[Any] = [tensor.grad_fn for _, tensor in _tensors(value)] if self.backward else []
        while nodes:
            node = nodes.pop()
            # A node with no successor adds to a parameter's gradient, and outlives the step.
            if node is not None and node.next_functions and _WATCHED not in node.metadata:
                node.metadata[_WATCHED] = True
                following = [successor for successor, _ in node.next_functions]
                used = [successor is not None for successor in following]
                node.register_hook(partial(self._after_node, f"{title}, in {node.name()}", used))
                nodes += following

    def _after_node(self, place: str, used: list[bool], made: tuple[Any, ...], received: tuple[Any, ...]) -> None:
        if not self.backward:
            return
        gradients = [gradient for gradient, is_used in zip(made, used, strict=True) if is_used]
        if _holds(torch.isnan, gradients):
            self._fail(f"it was made in the backward pass of {place}.{self._inf_source(self.step())}")
        if _holds(torch.isinf, gradients) and not _holds(torch.isinf, received):
            self.inf_gradient = (self.step(), place)

    def _inf_source(self, since: int = 0) -> str:
        """The gradient of sqrt at 0 is inf, and becomes NaN only in a later node or in the optimizer."""
        if self.inf_gradient is None or self.inf_gradient[0] < since:
            return ""
        step, place = self.inf_gradient
        return f"\nBefore that, at step {step}, a gradient became inf in the backward pass of {place}."

    def _fail(self, cause: str) -> NoReturn:
        self.calls.clear()
        raise RunError(f"NaN at step {self.step()}: {cause}")


def _title(name: str, layer: nn.Module) -> str:
    # FSDP gives a module a class of its own making.
    kind = type(layer).__name__.removeprefix("FSDP")
    return f'layer "{name}" ({kind})' if name else f"the model ({kind})"


def _tensors(value: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, entry in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(entry, f"{path}[{key!r}]")
    elif is_dataclass(value):
        for key in value.__dataclass_fields__:
            yield from _tensors(getattr(value, key, None), f"{path}.{key}")


def _holds(test: Callable[[Tensor], Tensor], value: object) -> bool:
    """Whether `test` is true of any number in the tensors of `value`."""
    for _, tensor in _tensors(value):
        tensor = local(torch.func.debug_unwrap(tensor).detach())  # Under vmap, a tensor has no truth value.
        if tensor.is_floating_point() or tensor.is_complex():
            parts = (
                tensor.unbind() if tensor.is_nested else [tensor.coalesce().values() if tensor.is_sparse else tensor]
            )
            if any(test(part).any() for part in parts):
                return True
    return False
