"""Flips and shifts whose draws are a function of seed, epoch and sample, not of a generator's state."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from runner.config.checks import Whole
from runner.errors import ConfigError
from runner.system.seeding import Stream, derive, mix


@dataclass(frozen=True)
class Augment:
    flip: bool = False  # left to right, for half of the samples
    shift: Whole = 0  # by up to this many pixels along each axis, filling with zeros

    def __bool__(self) -> bool:
        return self.flip or self.shift > 0

    def draws(self, seed: int, epoch: int, indices: np.ndarray) -> torch.Tensor:
        """For each sample: whether it is flipped, and the corner of its window in the padded image."""
        bits = mix(derive(seed, Stream.AUGMENT, epoch), indices.astype(np.uint64))
        choices = 2 * self.shift + 1
        columns = [bits & int(self.flip), (bits >> 8 & 0xFFFFFF) % choices, (bits >> 32) % choices]
        return torch.from_numpy(np.stack(columns, axis=1).astype(np.int64))

    def __call__(self, images: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        """Augment a batch of shape (N, C, H, W)."""
        _, _, height, width = images.shape
        flipped, top, left = draws.to(images.device).unbind(1)
        # NumPy copies whole rows where torch indexes each value.
        in_numpy = images.is_cpu and images.dtype != torch.bfloat16 and not images.requires_grad
        if self.shift:
            windows = F.pad(images, [self.shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
            if in_numpy:
                images = torch.from_numpy(windows.numpy()[np.arange(len(images)), :, top.numpy(), left.numpy()])
            else:
                images = windows[torch.arange(len(images), device=images.device), :, top, left]
        if self.flip and images.is_cpu:
            chosen = flipped.nonzero()[:, 0]
            images = images if self.shift else images.clone()
            images.index_copy_(0, chosen, images.index_select(0, chosen).flip(3))
        elif self.flip:  # Choosing would make the host wait for the device.
            images = torch.where(flipped.bool()[:, None, None, None], images.flip(3), images)
        return images.contiguous()

    def each(self, images: list[torch.Tensor], draws: torch.Tensor) -> torch.Tensor | list[torch.Tensor]:
        """As one batch where the images are alike, and else one by one."""
        if len({(image.shape, image.dtype) for image in images}) == 1:
            return self(torch.stack(images), draws)
        return [self(image[None], draw[None])[0] for image, draw in zip(images, draws, strict=True)]

    def check(self, item: Any) -> None:
        """Refuse a data set whose items this would corrupt."""
        if not (isinstance(item, tuple | list) and getattr(item[0], "ndim", 0) == 3):
            raise ConfigError(
                "data.augment needs items of (image, label), with the image of shape (C, H, W).\n"
                "Set data.augment.flip=false data.augment.shift=0."
            )
        if any(isinstance(target, dict) or getattr(target, "ndim", 0) > 1 for target in item[1:]):
            raise ConfigError(
                "data.augment would move the images but not their boxes or masks.\n"
                "Set data.augment.flip=false data.augment.shift=0, and augment in the data set."
            )
