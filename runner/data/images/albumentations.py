"""Albumentations' transforms in `data.transforms`. They take arrays by keyword, where torchvision's take an image."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def is_albumentations(transform: object) -> bool:
    return any(kind.__module__.startswith("albumentations.") for kind in type(transform).__mro__)


def steps_of(transform: object) -> Iterator[object]:
    """The transform, and if it is albumentations' `Compose`, `OneOf` or the like, all that it has inside."""
    yield transform
    if is_albumentations(transform):
        for inner in getattr(transform, "transforms", ()):
            yield from steps_of(inner)


def applied(transform: Any, image: Any) -> Any:
    """Takes and gives what torchvision's transforms do: a PIL image, or a tensor of shape (C, H, W)."""
    from PIL.Image import fromarray

    is_tensor = isinstance(image, torch.Tensor)
    result = transform(image=image.permute(1, 2, 0).contiguous().numpy() if is_tensor else np.array(image))["image"]
    if isinstance(result, torch.Tensor):
        return result
    pixels = np.ascontiguousarray(np.atleast_3d(result))
    if is_tensor or pixels.dtype != np.uint8:
        return torch.from_numpy(pixels).permute(2, 0, 1)
    return fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
