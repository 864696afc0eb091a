"""A small U-Net, which gives logits for each pixel of an image of any size."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.config.checks import Count


class UNet(nn.Module):
    def __init__(
        self, input_shape: Sequence[Count], num_outputs: Count, channels: Sequence[Count] = (16, 32, 64)
    ) -> None:
        super().__init__()
        if len(input_shape) != 3 or not channels:
            raise ValueError("unet needs images of shape (C, H, W), and at least one entry in model.channels.")
        self.backbone = nn.ModuleList(_stage(*sizes) for sizes in pairwise([input_shape[0], *channels]))
        self.decoder = nn.ModuleList(_stage(deep + size, size) for deep, size in pairwise(channels[::-1]))
        self.head = nn.Conv2d(channels[0], num_outputs, 1)

    def forward(self, images: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for stage in self.backbone:
            skips.append(stage(F.max_pool2d(skips[-1], 2, ceil_mode=True) if skips else images))
        features = skips.pop()
        for stage in self.decoder:
            skip = skips.pop()
            features = stage(torch.cat([F.interpolate(features, skip.shape[2:]), skip], 1))
        return self.head(features)


def _stage(inputs: int, outputs: int) -> nn.Sequential:
    # Group norm, because a pass holds few images, and so that ranks and accumulation change nothing.
    groups = 4 if outputs % 4 == 0 else 1
    layers: list[nn.Module] = []
    for depth in (inputs, outputs):
        layers += [nn.Conv2d(depth, outputs, 3, padding=1, bias=False), nn.GroupNorm(groups, outputs), nn.ReLU()]
    return nn.Sequential(*layers)
