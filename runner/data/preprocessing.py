"""What a model's weights expect of their input images."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Preprocessing:
    size: int
    crop_share: float = 1.0  # of the shorter side that the centre crop keeps
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)

    def normalise(self, images: Tensor) -> Tensor:
        """From values in 0..1. Grey images get three channels."""
        return (images - torch.tensor(self.mean)[:, None, None]) / torch.tensor(self.std)[:, None, None]
