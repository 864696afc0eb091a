"""A Keras-style table of a model's layers."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from runner.introspection.state.trials import remember_attributes
from runner.system.devices import device_of
from runner.system.internals import tree_leaves
from runner.system.seeding import random_state_kept

_MIB = 2**20


@dataclass
class Row:
    name: str
    kind: str
    params: int  # those that no earlier row has counted
    shapes: list[tuple[int, ...]] | None = None  # of the outputs; None for a layer that did not run


@dataclass
class Summary:
    total_params: int
    trainable_params: int
    param_bytes: int
    rows: list[Row] = field(default_factory=list)
    batch_size: int = 1
    input_bytes: int = 0
    output_bytes: int = 0
    note: str = ""  # why there are no shapes, if there are none

    def __str__(self) -> str:
        cells = [("Layer (type)", "Output shape", "Params")]
        for row in self.rows:
            shapes = "-" if not row.shapes else ", ".join(map(str, row.shapes[:4]))
            more = ", ..." if row.shapes and len(row.shapes) > 4 else ""
            cells.append((f"{row.name} ({row.kind})".strip(), shapes + more, f"{row.params:,}"))
        widths = [max(len(line[column]) for line in cells) for column in range(3)]
        lines = [f"{a:<{widths[0]}}  {b:<{widths[1]}}  {c:>{widths[2]}}" for a, b, c in cells]
        rule = "=" * len(lines[0])
        passes = 2 * self.output_bytes / _MIB  # each output, and its gradient
        totals = [
            f"Total params: {self.total_params:,}",
            f"Trainable params: {self.trainable_params:,}",
            f"Non-trainable params: {self.total_params - self.trainable_params:,}",
            f"Params size (MiB): {self.param_bytes / _MIB:.2f}",
        ]
        sizes = [
            f"Input size (MiB): {self.input_bytes / _MIB:.2f}",
            f"Forward/backward pass size, one sample (MiB): {passes / self.batch_size:.2f}",
            f"Forward/backward pass size, batch of {self.batch_size} (MiB): {passes:.2f}",
            f"Estimated total size (MiB): {(self.input_bytes + self.param_bytes) / _MIB + passes:.2f}",
        ]
        return "\n".join([lines[0], rule, *lines[1:], rule, *totals, *([self.note] if self.note else sizes)])

    __repr__ = __str__


def summary(
    model: nn.Module,
    input_size: Any = None,
    *,
    inputs: Any = None,
    dtypes: torch.dtype | Sequence[torch.dtype] | None = None,
) -> Summary:
    """Summarise `model` by running it once, leaving it and the random state as they were.

    `input_size` is a shape with the batch dimension, or a list of shapes for several inputs. In its
    place `inputs` gives a tensor, a tuple of arguments or a dict of keyword arguments. Without `dtypes`
    the inputs are floats, or integers if the model needs them.
    """
    if (input_size is None) == (inputs is None):
        raise ValueError("summary needs either input_size, such as (2, 3, 224, 224), or inputs.")
    if any(map(is_lazy, model.parameters())):
        model = copy.deepcopy(model)  # Running it would fix the sizes of its lazy layers.
    if any(isinstance(leaf, Tensor) for leaf in tree_leaves(input_size)):
        inputs, input_size = input_size, None
    if input_size is None:
        return _summarise_call(model, inputs)
    shapes = [input_size] if isinstance(input_size[0], int) else list(input_size)
    if any(size < 1 for shape in shapes for size in shape):
        raise ValueError(f"input_size {input_size} must be all positive; it includes the batch dimension.")
    like = next(model.parameters(), torch.zeros(()))
    if dtypes is not None:
        guesses = [[dtypes] * len(shapes) if isinstance(dtypes, torch.dtype) else list(dtypes)]
    else:  # Every mix of floats and integers, all floats first.
        kinds = (like.dtype, torch.long)
        guesses = [[kinds[n >> i & 1] for i in range(len(shapes))] for n in range(2 ** min(len(shapes), 4))]
    errors = []
    for guess in guesses:
        zeros = (torch.zeros(*s, dtype=d, device=like.device) for s, d in zip(shapes, guess, strict=True))
        try:
            return _summarise_call(model, tuple(zeros))
        except (RuntimeError, TypeError, IndexError) as error:
            errors.append(error)
    raise errors[0]


def summarise(model: nn.Module, run: Callable[[], object], batch: object, batch_size: int) -> Summary:
    """The summary of `model` as `run` uses it on `batch`."""
    called: list[tuple[str, nn.Module, list[tuple[int, ...]]]] = []
    output_bytes = 0

    def record(name: str, is_leaf: bool, layer: nn.Module, _: object, output: object) -> None:
        nonlocal output_bytes
        tensors = _tensors(output)
        called.append((name, layer, [_sample_shape(tensor, layer, batch_size) for tensor in tensors]))
        output_bytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors) if is_leaf else 0

    with ExitStack() as hooks, untouched(model):
        for name, layer, is_leaf in _layers(model):
            hooks.enter_context(layer.register_forward_hook(partial(record, name, is_leaf)))
        run()
    result = parameters_only(model, called=called)
    result.batch_size, result.output_bytes = batch_size, output_bytes
    result.input_bytes = sum(tensor.numel() * tensor.element_size() for tensor in _tensors(batch))
    return result


def parameters_only(model: nn.Module, note: str = "", called: Sequence[tuple[str, nn.Module, Any]] = ()) -> Summary:
    """A summary with a row for each call in `called`, then for each other layer that has parameters."""
    leaves = {name: leaf for name, _, leaf in _layers(model)}
    rows = []
    counted: set[int] = set()
    for name, layer, shapes in (*called, *((name, layer, None) for name, layer, _ in _layers(model))):
        own = [p for p in layer.parameters(recurse=leaves[name]) if id(p) not in counted]
        counted.update(map(id, own))
        if own or shapes is not None:
            kind = type(layer).__name__.removeprefix("FSDP")  # Sharding gives a layer a subclass.
            rows.append(Row(name, kind, sum(p.numel() for p in own), shapes))
    parameters = list(model.parameters())
    return Summary(
        total_params=sum(p.numel() for p in parameters),
        trainable_params=sum(p.numel() for p in parameters if p.requires_grad),
        param_bytes=sum(p.numel() * p.element_size() for p in parameters),
        rows=rows,
        note=note,
    )


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Run `model` in eval mode, then give back its modes, buffers and attributes, and the random state."""
    modes = [(layer, layer.training) for layer in model.modules()]
    restore_buffers, restore_attributes = remember_buffers(model), remember_attributes(model)
    try:
        with random_state_kept(device_of(model)), torch.no_grad():
            model.eval()
            yield
    finally:
        for layer, training in modes:
            layer.training = training
        restore_attributes()
        restore_buffers()


def remember_buffers(model: nn.Module) -> Callable[[], None]:
    """Returns a function that puts the model's buffers back as they are now."""
    buffers = [
        (layer, name, buffer, buffer.clone())
        for layer in model.modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if not is_lazy(buffer)
    ]

    def restore() -> None:
        for layer, name, buffer, value in buffers:
            # Through `data`, so that a graph which has saved this buffer stays valid.
            buffer.data.copy_(value)
            setattr(layer, name, buffer)

    return restore


def _summarise_call(model: nn.Module, inputs: Any) -> Summary:
    arguments = inputs if isinstance(inputs, tuple | list) else () if isinstance(inputs, Mapping) else (inputs,)
    keywords = inputs if isinstance(inputs, Mapping) else {}
    first = next((tensor for tensor in _tensors(inputs) if tensor.ndim), torch.zeros(1))
    return summarise(model, lambda: model(*arguments, **keywords), inputs, len(first))


def _layers(module: nn.Module, name: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, nn.Module, bool]]:
    """The modules that get a row, and whether each is a leaf: leaves, and others with parameters of their own."""
    seen = set() if seen is None else seen
    if id(module) in seen:
        return
    seen.add(id(module))
    children = [(n, child) for n, child in module.named_children() if n != "parametrizations"]
    # Attention uses its child's weights without calling it, and a scripted module takes no hooks inside.
    if not children or isinstance(module, nn.MultiheadAttention | torch.jit.ScriptModule):
        yield name, module, True
        return
    if list(module.parameters(recurse=False)):
        yield name, module, False
    for child_name, child in children:
        yield from _layers(child, f"{name}.{child_name}".lstrip("."), seen)


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and not leaf.is_nested]


def _sample_shape(tensor: Tensor, layer: nn.Module, batch_size: int) -> tuple[int, ...]:
    """The shape without the batch dimension; the whole shape if the batch does not come first."""
    batch_first = tensor.shape[:1] == (batch_size,) and getattr(layer, "batch_first", True)
    return tuple(tensor.shape[1:] if batch_first else tensor.shape)
