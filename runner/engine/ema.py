"""An exponential moving average of a model's weights and floating-point buffers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from runner.tensors.sharded import local, placed_like


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay = model, decay
        self.restart()

    def restart(self) -> None:
        """Begin at the model's present weights."""
        # A constant such as an attention mask may hold -inf, whose average with itself is NaN.
        tensors = {
            name: tensor.detach()
            for name, tensor in self.model.state_dict().items()
            if torch.is_tensor(tensor) and tensor.is_floating_point() and not _infinite_buffer(self.model, name)
        }
        # In half precision, most updates would be too small to change the average at all.
        self.average = {k: t.to(torch.promote_types(t.dtype, torch.float32), copy=True) for k, t in tensors.items()}
        self._widened = any(self.average[name].dtype != tensor.dtype for name, tensor in tensors.items())
        self._slots = [_slot(self.model, name) for name in self.average]

    @torch.no_grad()
    def update(self) -> None:
        averages, live = [local(tensor) for tensor in self.average.values()], self._live()
        if self._widened:
            live = [tensor.to(average.dtype) for tensor, average in zip(live, averages, strict=True)]
        torch._foreach_lerp_(averages, live, 1 - self.decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model for a while."""
        with torch.no_grad():
            kept = [tensor.clone() for tensor in self._live()]
            torch._foreach_copy_(self._live(), [local(tensor) for tensor in self.average.values()])
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_(self._live(), kept)

    def state_dict(self) -> dict[str, Any]:
        return self.average

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A checkpoint of changes leaves out what has never moved, and so is its own average."""
        self.average = {
            name: placed_like(state[name], tensor).to(tensor.dtype) if name in state else tensor
            for name, tensor in self.average.items()
        }

    def _live(self) -> list[torch.Tensor]:
        # Looked up each time, because a layer may replace its buffer rather than write into it.
        return [local(getattr(layer, name)) for layer, name in self._slots]


def _slot(model: nn.Module, key: str) -> tuple[nn.Module, str]:
    owner, _, name = key.rpartition(".")
    return model.get_submodule(owner), name


def _infinite_buffer(model: nn.Module, key: str) -> bool:
    layer, name = _slot(model, key)
    buffer = dict(layer.named_buffers(recurse=False, remove_duplicate=False)).get(name)
    return buffer is not None and not bool(buffer.isfinite().all())
