"""Flips and shifts whose draws are a function of seed, epoch and sample, not of a generator's state."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from runner.config.checks import Whole
from runner.errors import ConfigError
from runner.seeding import Stream, derive, mix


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
        _, channels, height, width = images.shape
        flipped, top, left = draws[:, :, None, None, None].unbind(1)
        rows = top + torch.arange(height, device=images.device)[:, None]
        across = torch.arange(width, device=images.device)
        columns = left + torch.where(flipped.bool(), width - 1 - across, across)
        padded = F.pad(images, [self.shift] * 4)
        band = padded.gather(2, rows.expand(-1, channels, -1, padded.shape[3]))
        return band.gather(3, columns.expand(-1, channels, height, -1))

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
