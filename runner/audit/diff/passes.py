"""The values that cross a module's border in the forward and backward passes, each with the module that made it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from runner.audit.diff.shelf import Shelf
from runner.system.internals import dispatch_modes_off, tree_leaves
from runner.tasks.task_module import TaskModule

_MAKER = "runner.diff"  # in the metadata of a node of the autograd graph


@dataclass(frozen=True)
class Value:
    stage: Literal["forward", "backward"]
    layer: str | None  # the innermost module whose code made it; None for the task
    name: str
    file: Path


def root_name(model: nn.Module) -> str:
    return type(model).__name__.removeprefix("FSDP")


class PassWatch:
    """A value counts only where it first appears, so a layer that hands its input on leaves no trace."""

    def __init__(self, task_module: TaskModule, shelf: Shelf) -> None:
        self.task_module, self.shelf = task_module, shelf
        self.values: dict[Path, Value] = {}
        self._inside: list[str | None] = [None]

    def take(self) -> list[Value]:
        """Those since the last call, in the order in which they were computed."""
        values, self.values = self.values, {}
        return list(values.values())

    @contextmanager
    def watching(self) -> Iterator[None]:
        model = self.task_module.model
        with ExitStack() as stack:
            stack.enter_context(self.task_module.register_forward_hook(self._after_task))
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                    enter = partial(self._enter, name or root_name(model))
                    stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    # Activation checkpointing ends a recomputation with an exception.
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            self._note((args, kwargs), f"the input of {name}")
            self._inside.append(name)

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        if not torch.compiler.is_compiling() and len(self._inside) > 1:
            self._note(output, f"the output of {self._inside[-1]}")
            self._inside.pop()

    def _after_task(self, module: nn.Module, args: object, output: object) -> None:
        self._note(tree_leaves(output)[0], "the loss")

    def _note(self, tree: object, name: str) -> None:
        for leaf in tree_leaves(tree):
            if isinstance(leaf, Tensor):
                self._keep("forward", self._inside[-1], name, leaf)
                self._claim(leaf.grad_fn, self._inside[-1])

    def _claim(self, last: Node | None, layer: str | None) -> None:
        """Give `layer` the operations that lead to `last` and have no module yet, and watch what they hand to others.

        A hook on a layer's input would see only the sum over all that use the input, as beside a residual connection.
        """
        waiting, claimed = [last], []
        while waiting:
            node = waiting.pop()
            # A leaf's node has no successors, and lives longer than the step.
            if node is not None and node.next_functions and _MAKER not in _metadata(node):
                _metadata(node)[_MAKER] = layer
                claimed.append(node)
                waiting += [following for following, _ in node.next_functions]
        for node in claimed:
            leaving = [each is not None and _metadata(each).get(_MAKER, "") != layer for each, _ in node.next_functions]
            if any(leaving):
                node.register_hook(partial(self._after_backward, layer, leaving))

    def _after_backward(
        self, layer: str | None, leaving: list[bool], made: Sequence[Tensor | None], given: object
    ) -> None:
        for gradient, leaves in zip(made, leaving, strict=False):
            if leaves and gradient is not None:
                self._keep("backward", layer, f"a gradient from the backward of {layer or 'the task'}", gradient)

    def _keep(self, stage: Literal["forward", "backward"], layer: str | None, name: str, tensor: Tensor) -> None:
        if not (tensor.is_nested or tensor.is_meta):
            with dispatch_modes_off():  # Selective checkpointing counts a layer's operations.
                file = self.shelf.keep(tensor)
            self.values.setdefault(file, Value(stage, layer, name, file))


def _metadata(node: Node) -> dict[str, str | None]:
    return node.metadata  # type: ignore[return-value]  # torch declares it as a method.
