"""How graphs are compiled, and the eager trial that comes first. All use of torch.compile's internals is here."""

import logging
import random
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn

from runner.config.checks import Auto
from runner.engine.precision import autocast
from runner.introspection.layer_summary import untouched
from runner.system.cuda import graph_options
from runner.system.devices import backend
from runner.tasks.task_module import TaskModule

log = logging.getLogger(__name__)
_SMALL_PASS = 256 * 2**20  # bytes


class Unfit(Exception):
    """The graph would not do what an eager pass does."""


TRACING_ERRORS = (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit, Unfit)
CompilerFailed = torch._dynamo.exc.BackendCompilerFailed


def wants_cuda_graph(memory: int, setting: bool | Auto, device: torch.device) -> bool:
    """A CUDA graph saves launches, which only a small pass feels, and keeps that pass's memory for itself."""
    return (memory <= _SMALL_PASS if setting == "auto" else setting) and backend(device.type).has_graphs


def forget_graphs(function: Callable[..., Any]) -> None:
    """Or each change of the frozen set would count as a recompilation."""
    torch._dynamo.reset_code(function.__code__)


def allowing_graphs(count: int) -> AbstractContextManager[None]:
    return torch._dynamo.config.patch(recompile_limit=count)


def forward_graphs(function: Callable[..., Any], **more: Any) -> Callable[..., Any]:
    """Autograd runs their backward graphs."""
    return torch.compile(function, backend=_inductor, options={"fallback_random": True}, **more)


def _inductor(graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    if any(node.op == "placeholder" and node.name.startswith("random_value") for node in graph.graph.nodes):
        log.warning(
            "trainer.compile leaves a graph eager: it takes a number from Python's `random`, which torch's "
            "kernels misread. Draw it with torch."
        )
        return graph.forward
    return import_module("torch._inductor").compile(graph, inputs, options)


def one_graph(
    function: Callable[..., Any], device: torch.device, static: Iterable[Tensor], replays: bool
) -> Callable[..., Any]:
    """With kernels for each shape. `replays`: as a CUDA graph, which must know the tensors that stay where they are."""
    for tensor in static if replays else ():
        torch._dynamo.mark_static_address(tensor)
    if device.type == "cpu":  # The C++ build would warn that it finds no CUDA runtime.
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    options: dict[str, Any] = {
        "fallback_random": True,  # Dropout draws as it does in eager mode.
        **graph_options(replays),
        "cpp_wrapper": device.type == "cpu",
        "guard_filter_fn": _guards_worth_checking,
    }
    forget_graphs(function)
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def try_eagerly(
    task_module: TaskModule, example: Any, trainable: list[Any], device: torch.device, precision: str
) -> int:
    """Raise `Unfit` if a graph would differ from this pass. Returns the bytes of its gradients and activations."""
    if isinstance(example, int):  # This pass would step its environment, if it has one.
        raise Unfit("the task makes its own samples")
    if any(parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in trainable):
        raise Unfit("a parameter has a hook on its gradient")
    sizes = [parameter.nbytes for parameter in trainable]

    def measured(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter) and not tensor.is_sparse:
            sizes.append(tensor.nbytes)
        return tensor.detach()

    modes, buffers = [(layer, layer.training) for layer in task_module.modules()], dict(task_module.named_buffers())
    with untouched(task_module.model), task_module.task.state_kept(), torch.enable_grad(), autocast(device, precision):
        for layer, training in modes:
            layer.training = training
        before = random.getstate()
        with torch.autograd.graph.saved_tensors_hooks(measured, lambda tensor: tensor):
            loss, _, _ = task_module(example)
        if random.getstate() != before:
            raise Unfit("the pass draws from Python's `random`")
        gradients = torch.autograd.grad(loss, trainable, allow_unused=True)
        if replaced := [name for name, buffer in task_module.named_buffers() if buffer is not buffers.get(name)]:
            raise Unfit(f"the buffer {replaced[0].removeprefix('model.')} is replaced, not changed in place")
    if any(gradient is None for gradient in gradients):  # The graph would give it zero, and decay it.
        raise Unfit("some parameters take no part in the loss")
    if any(gradient.is_sparse for gradient in gradients):
        raise Unfit("some gradients are sparse")
    return sum(sizes)


def _guards_worth_checking(guards: list[Any]) -> list[bool]:
    """All on the model, the task and the batch. Half of them only check that torch's own code is unchanged."""
    return [not guard.name.startswith(("G['__import_torch", "__import__('torch")) for guard in guards]
