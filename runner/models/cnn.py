"""A small convolutional network: stages of 3x3 convolutions and pooling, then one hidden layer."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from runner.config.checks import Count, Fraction


class CNN(nn.Module):
    def __init__(
        self,
        input_shape: Sequence[Count],
        num_outputs: Count,
        channels: Sequence[Count] = (32, 64),
        convs_per_stage: Count = 1,
        hidden: Count = 128,
        dropout: Fraction = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        if len(input_shape) != 3:
            raise ValueError(f"cnn needs images of shape (C, H, W), not {tuple(input_shape)}. Use model=mlp.")
        depth, height, width = input_shape
        layers: list[nn.Module] = []
        for size in channels:
            for index in range(convs_per_stage):
                layers.append(nn.Conv2d(depth, size, 3, padding=1, bias=not batch_norm))
                layers += [nn.BatchNorm2d(size)] if batch_norm else []
                # Pooling before the ReLU gives the same result with a quarter of its work.
                layers += [nn.MaxPool2d(2, ceil_mode=True)] if index == convs_per_stage - 1 else []
                layers.append(nn.ReLU())
                depth = size
            height, width = math.ceil(height / 2), math.ceil(width / 2)
        layers += [nn.Flatten(), nn.Dropout(dropout), nn.Linear(depth * height * width, hidden), nn.ReLU()]
        self.backbone = nn.Sequential(*layers, nn.Dropout(dropout))
        self.head = nn.Linear(hidden, num_outputs)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))
