"""What a model's weights expect of their input images."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, get_args

import torch
from torch import Tensor

CropMode = Literal["center", "squash", "border"]
Step = dict[str, Any]  # of the preprocessing, as an export's JSON file states it
READ: Step = {"op": "read", "exif_transpose": True, "background": [255, 255, 255], "mode": "RGB"}
SCALE: Step = {"op": "scale", "divisor": 255}


def read_step(pixel_range: tuple[float, float] | None) -> Step:
    return READ | ({"range": list(pixel_range)} if pixel_range else {})


@dataclass(frozen=True)
class Preprocessing:
    size: int
    crop_share: float = 1.0  # of the shorter side that the centre crop keeps
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    crop_mode: CropMode = "center"  # as in timm: resize the shorter side, both sides, or the longer one and pad

    def __post_init__(self) -> None:
        if self.crop_mode not in get_args(CropMode):
            raise ValueError(f"crop_mode is one of {', '.join(get_args(CropMode))}, not {self.crop_mode!r}.")

    def normalise(self, images: Tensor) -> Tensor:
        """From values in 0..1. Grey images get three channels."""
        return (images - torch.tensor(self.mean)[:, None, None]) / torch.tensor(self.std)[:, None, None]

    def from_bytes(self, images: Tensor) -> Tensor:
        """Scale uint8 images to 0..1 and normalise them, on any device."""
        white, mean, std = _constants(tuple(self.mean), tuple(self.std), images.device)
        scaled = images.float().div_(white)
        return scaled.sub_(mean).div_(std) if scaled.shape[-3] == len(mean) == len(std) else (scaled - mean) / std

    def normalising(self) -> Step:
        return {"op": "normalize", "mean": list(map(float, self.mean)), "std": list(map(float, self.std))}


@lru_cache(maxsize=16)
def _constants(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> list[Tensor]:
    # 255 as a tensor, since a GPU multiplies by a plain number's reciprocal, which rounds otherwise.
    with torch.inference_mode(False):
        return [torch.tensor(values, device=device)[:, None, None] for values in ((255.0,), mean, std)]
