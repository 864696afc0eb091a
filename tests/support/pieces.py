"""Constructors that do all that real ones do to their weights. `tiny_gpt` has a small model built in pieces."""

import numpy as np
import torch
from torch import nn

from runner.build.sharding import layers, pieces
from runner.deferred import tensor
from runner.models.gpt import GPT

LIMITS = ((tensor, "LARGE", 64), (pieces, "SMALL", 0), (layers, "LARGE", 64))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(40, 16, padding_idx=1), nn.Linear(16, 40)
        self.head.weight = self.tokens.weight
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
        self.recurrent, self.wide, self.square = nn.LSTM(16, 16), nn.Linear(32, 16), nn.Linear(16, 16)
        self.legacy = nn.Parameter(torch.Tensor(20, 20))
        self.own = nn.Parameter(torch.randn(20, 20, generator=torch.Generator().manual_seed(5)) * np.random.rand())
        self.register_buffer("noise", torch.rand(30, 30).tril(), persistent=False)
        self.table = torch.randn(10, 10)
        nn.init.trunc_normal_(self.legacy, std=1.0)
        nn.init.orthogonal_(self.wide.weight)
        nn.init.eye_(self.square.weight)
        scale = torch.rand(16)
        self.square.weight.data[3:9].mul_(scale).add_(self.wide.weight.data[:6, :16])
        scale.zero_()
        self.wide.weight.data = self.wide.weight.data / self.wide.weight.data.std()
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3)).double()
        self.last = nn.Linear(16, 16)


class FromNumpy(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.after = (nn.Linear(16, 16) for _ in range(4))
        self.a.weight.data.copy_(torch.from_numpy(np.random.randn(16, 16)))
        self.b.weight.data = torch.from_numpy(np.random.randn(16, 16)).float()
        self.b.weight.data.mul_(2)
        self.c.weight.detach().numpy()[2] = np.random.randn(16)
        self.grown = nn.Parameter(torch.empty(0))
        self.grown.data = torch.randn(16, 16)


class Resized(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 16).resize_(20, 20).normal_())


def __getattr__(name):
    """Only in a process that asks for `tiny_gpt` are the limits lowered."""
    if name != "tiny_gpt":
        raise AttributeError(name)
    for module, limit, value in LIMITS:
        setattr(module, limit, value)
    return GPT


class Reads(GPT):
    """Uses its embedding's weight for itself in training, and changes its logits in place."""

    def forward(self, tokens):
        logits = super().forward(tokens)
        logits /= 2
        return logits + self.tokens.weight.mean() if self.training else logits
