"""A model and a data set of your own. Nothing here imports runner."""

import math

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset


class Points(Dataset[tuple[Tensor, int]]):
    """Points on two interleaved spirals."""

    def __init__(self, split: str) -> None:
        generator = torch.Generator().manual_seed(0 if split == "train" else 1)
        size = 1000 if split == "train" else 200
        self.labels = torch.arange(size) % 2
        radius = 0.2 + 0.8 * torch.rand(size, generator=generator)
        angle = 2 * math.pi * radius + math.pi * self.labels
        self.points = 2 * torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.points[index], int(self.labels[index])


class Net(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.head = nn.Linear(width, 2)

    def forward(self, points: Tensor) -> Tensor:
        return self.head(self.backbone(points))
