"""`trainer.sync_batch_norm`. Torch's own conversion builds new layers, and so drops all that a subclass does."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.nn.modules._functions import SyncBatchNorm as OverRanks
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

log = logging.getLogger(__name__)
_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def synchronise_batch_norm(model: nn.Module) -> None:
    """Each layer stays the object that it is, with its hooks, children and attributes."""
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm):
            kind: type = type(layer)
            layer.__class__ = nn.SyncBatchNorm if kind in _PLAIN else _synchronised(kind)
            vars(layer).setdefault("process_group", None)


class _Marked(nn.SyncBatchNorm):
    """For those who ask whether a layer is synchronised. It comes last, so it takes the calls of `super().forward`."""

    forward = _BatchNorm.forward


@cache
def _synchronised(kind: Any) -> type:
    @torch.compiler.disable
    def forward(self: _BatchNorm, *args: Any, **kwargs: Any) -> Any:
        if not self.training:
            return kind.forward(self, *args, **kwargs)
        with _Redirect() as redirect:
            output = kind.forward(self, *args, **kwargs)
        if not redirect.was_called:
            _warn(kind)
        return output

    def reduce(self: _BatchNorm, protocol: int) -> tuple[Any, ...]:
        return _blank, (kind,), self.__getstate__()  # Pickle could not find this class by its name.

    bases = (_Marked,) if kind is _BatchNorm else (kind, _Marked)
    return type(f"Sync{kind.__name__}", bases, {"forward": forward, "__reduce_ex__": reduce})


def _blank(kind: type) -> object:
    return object.__new__(_synchronised(kind))


@cache
def _warn(kind: type) -> None:
    log.warning(
        f"trainer.sync_batch_norm: {kind.__name__} does not call torch.nn.functional.batch_norm, so any statistics "
        "that it takes are those of one rank. Have it call that, or super().forward."
    )


class _Redirect(TorchFunctionMode):
    was_called = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            self.was_called, func = True, _batch_norm
        return func(*args, **(kwargs or {}))


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not (training and distributed.is_initialized()):
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    ranks = distributed.group.WORLD, distributed.get_world_size()
    return OverRanks.apply(input, weight, bias, running_mean, running_var, eps, momentum, *ranks)
