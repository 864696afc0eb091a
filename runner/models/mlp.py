"""A multi-layer perceptron over the flattened input."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from runner.config.checks import Count, Fraction


class MLP(nn.Module):
    def __init__(
        self,
        input_shape: Sequence[Count],
        num_outputs: Count,
        hidden: Sequence[Count] | Count = (256, 128),
        dropout: Fraction = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        width = math.prod(input_shape)
        for size in [hidden] if isinstance(hidden, int) else hidden:
            layers.append(nn.Linear(width, size, bias=not batch_norm))
            layers += [nn.BatchNorm1d(size), nn.ReLU()] if batch_norm else [nn.ReLU()]
            layers += [nn.Dropout(dropout)] if dropout else []
            width = size
        self.backbone = nn.Sequential(*layers)
        self.head = nn.Linear(width, num_outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.backbone(inputs.flatten(1)))
