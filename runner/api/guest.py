"""Leaving a user's process and objects as they were, so that they can be used again."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from runner.system.devices import CPU, device_of
from runner.system.seeding import random_state_kept


@contextmanager
def as_guest(objects: Mapping[str, object]) -> Iterator[None]:
    """Restore the global random state, which a run seeds, and the state of the given modules, but for their weights."""
    with ExitStack() as stack:
        modules = [component for component in objects.values() if isinstance(component, nn.Module)]
        for device in {CPU, *map(device_of, modules)}:
            stack.enter_context(random_state_kept(device))
        stack.enter_context(torch.enable_grad())
        for module in modules:
            stack.enter_context(_borrowed(module))
        yield


@contextmanager
def weights_kept(model: object) -> Iterator[None]:
    values = {name: tensor.detach().to("cpu", copy=True) for name, tensor in _tensors(model).items()}
    try:
        yield
    finally:
        for name, tensor in _tensors(model).items():
            tensor.data.copy_(values.get(name, tensor))


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """Afterwards restore the model's devices, memory layouts, modes, `requires_grad` flags and `forward` methods."""
    places = {name: _place(tensor) for name, tensor in _tensors(model).items()}
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    modes = [(layer, layer.training, vars(layer).get("forward")) for layer in model.modules()]
    try:
        yield
    finally:
        for parameter, flag in flags:
            parameter.requires_grad, parameter.grad = flag, None
        for layer, training, forward in modes:
            layer.training = training
            vars(layer).pop("forward", None)
            if forward:
                layer.forward = forward
        if len(devices) == 1:
            model.to(
                devices.pop()
            )  # Unlike the loop below, this moves lazy layers, and has an RNN flatten its weights.
        for name, tensor in _tensors(model).items():
            device, shape, stride = places.get(name, _place(tensor))
            if tensor.shape == shape and _place(tensor) != (device, shape, stride):
                tensor.data = torch.empty_strided(shape, stride, dtype=tensor.dtype, device=device).copy_(tensor.data)


def _place(tensor: Tensor) -> tuple[torch.device, torch.Size, tuple[int, ...]]:
    return tensor.device, tensor.shape, tensor.stride()


def _tensors(model: object) -> dict[str, Tensor]:
    named = (*model.named_parameters(), *model.named_buffers()) if isinstance(model, nn.Module) else ()
    return {name: tensor for name, tensor in named if not is_lazy(tensor) and tensor.layout == torch.strided}
