"""The CPU buffers that a save copies the state into. They are reused, since allocating is slower than copying."""

import torch
from torch import Tensor

from runner.system.devices import backend


class HostCopies:
    """The nth tensor of each save goes to the nth buffer, so the save before must have been written."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._used = 0
        self._devices: set[torch.device] = set()

    def __call__(self, tensor: Tensor) -> Tensor:
        """The copy is complete after `finish`."""
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized or not tensor.numel():
            return tensor.to("cpu", copy=True)
        is_async = backend(tensor.device.type).has_streams
        place, self._used = self._used, self._used + 1
        if place == len(self._buffers) or _form(self._buffers[place]) != _form(tensor):
            self._buffers[place : place + 1] = [torch.empty_like(tensor, device="cpu", pin_memory=is_async)]
        if is_async:
            self._devices.add(tensor.device)
        return self._buffers[place].copy_(tensor, non_blocking=is_async)

    def finish(self) -> None:
        del self._buffers[self._used :]
        self._used = 0
        while self._devices:
            torch.accelerator.current_stream(self._devices.pop()).synchronize()


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()
