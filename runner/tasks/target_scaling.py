"""Folding the normalisation of a task's targets into the layer that predicts them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class TargetScaling:
    """The linear `layer` learns (target - mean) / std. `apply` changes its weights to give the target itself.

    With an `offset`, the target here is the true one less that, because single precision could not hold the sum.
    """

    layer: str
    mean: list[float]
    std: list[float]
    offset: list[float] | None = None

    def apply(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._affine(weights, _double(self.std), _double(self.mean))

    def undo(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._affine(weights, 1 / _double(self.std), -_double(self.mean) / _double(self.std))

    def _affine(self, weights: dict[str, Tensor], scale: Tensor, shift: Tensor) -> dict[str, Tensor]:
        weight, bias = (f"{self.layer}.{name}".lstrip(".") for name in ("weight", "bias"))
        return weights | {  # On the host, since not every device has double precision.
            weight: (weights[weight].cpu().double() * scale[:, None]).to(weights[weight]),
            bias: (weights[bias].cpu().double() * scale + shift).to(weights[bias]),
        }


def loses_differences(targets: np.ndarray) -> np.ndarray:
    """For each column, whether the steps of single precision are over a hundredth of how far its values spread."""
    spread = targets.std(axis=0)
    return (spread > 0) & (np.spacing(np.abs(targets).max(axis=0).astype(np.float32)) > spread / 100)


def _double(values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
