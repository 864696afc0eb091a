"""How far apart two tensors are, and whether rounding can explain that."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from runner.audit.states import tensor_difference

# What another order of summation may do to a result, as a share of its norm.
_ROUNDING = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_COMPUTED_IN = {"tf32": torch.float16, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass
class Size:
    values: int  # that differ
    of: int
    largest: float  # absolute
    relative: float  # the norm of the difference, over that of A's tensor
    is_rounding: bool

    def __str__(self) -> str:
        count = f"{self.values:,} of {self.of:,} values differ" if self.of > 1 else "It differs"
        verdict = "That is as small as rounding." if self.is_rounding else "That is more than rounding."
        return f"{count} by up to {self.largest:.3g}, which is {self.relative:.2g} of its norm in A. {verdict}"


def size_of(one: Tensor, other: Tensor, precisions: tuple[str, ...] = (), before: Tensor | None = None) -> Size | None:
    """None if the shapes differ, or no value does. `precisions` are those of the passes that have computed them.

    Weights after an update come with their value `before` it: a real change there is often tiny beside the weights.
    """
    if one.shape != other.shape:
        return None
    wide = torch.complex128 if one.is_complex() or other.is_complex() else torch.float64
    first, second = (one, other) if one.dtype == other.dtype else (one.to(wide), other.to(wide))
    if not (found := tensor_difference(first, second)):
        return None
    types = [one.dtype, other.dtype, *(_COMPUTED_IN[name] for name in precisions if name in _COMPUTED_IN)]
    limit = max(_ROUNDING.get(dtype, 0) for dtype in types) if one.is_floating_point() else 0
    if limit and before is not None and before.shape == one.shape and (norm := float(one.double().norm())):
        limit = limit * float((one.double() - before).norm()) / norm + torch.finfo(one.dtype).eps
    return Size(found.values, found.size, found.largest, found.relative, found.relative <= limit)


def relative_distance(pairs: "zip[tuple[Tensor, Tensor]]") -> float | None:
    """Of all the tensors as one vector. None if their shapes differ."""
    gap = norm = 0.0
    for one, other in pairs:
        if one.shape != other.shape:
            return None
        first, second = one.to_dense(), other.to_dense()
        gap = math.hypot(gap, float((first - second).abs().double().norm()))
        norm = math.hypot(norm, float(first.abs().double().norm()))
    return gap / norm if norm else None


def form_of(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
