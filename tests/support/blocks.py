"""Models whose blocks do all that a second call could get wrong."""

import random

import numpy as np
import torch
from torch import nn


class Tame(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.norm, self.drop = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.2)
        self.narrow = nn.Linear(32, 8)

    def forward(self, x):
        return x + self.narrow(self.drop(self.norm(self.wide(x)).tanh()))


class Stateless(Tame):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)


class Drawing(Tame):
    def forward(self, x):
        return (super().forward(x) * float(np.random.uniform(0.5, 1)) * random.uniform(0.5, 1)).tanh()


class Unruly(Drawing):
    def __init__(self):
        super().__init__()
        self.narrow = nn.utils.parametrizations.spectral_norm(self.narrow)
        self.calls, self.seen, self.generator = 0, [], torch.Generator().manual_seed(1)

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.seen.append(len(x))
        noise = torch.rand(8, generator=self.generator) if self.training else 1
        return (super().forward(x.mul_(0.9)) * noise * (1 + 1 / (1 + self.calls + len(self.seen)))).sin()


class Stack(nn.Module):
    def __init__(self, kind="Drawing"):
        super().__init__()
        self.stem, self.head = nn.Linear(16, 8), nn.Linear(8, 3)
        self.blocks = nn.ModuleList(globals()[kind]() for _ in range(2))

    def forward(self, images):
        x = self.stem(images.flatten(1))
        for block in self.blocks:
            x = block(x)
        return self.head(x)
