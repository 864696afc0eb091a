"""Constructors that do all that real ones do to their weights. `tiny_gpt` has a small model built in pieces."""

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from runner.assembly.sharding import deferred, layers
from runner.models.gpt import GPT
from runner.tensors.deferred import tensor
from tests.support.parts import Net

LIMITS = ((tensor, "LARGE", 64), (deferred, "SMALL", 0), (layers, "LARGE", 64))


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
    """Only in a process that asks for one of these models are the limits lowered."""
    models = {"tiny_gpt": GPT, "tiny_noting": Noting, "tiny_needs_sharding": NeedsSharding}
    if name not in models:
        raise AttributeError(name)
    for module, limit, value in LIMITS:
        setattr(module, limit, value)
    return models[name]


class Reads(GPT):
    """Uses its embedding's weight for itself in training, and changes its logits in place."""

    def forward(self, tokens):
        logits = super().forward(tokens)
        logits /= 2
        return logits + self.tokens.weight.mean() if self.training else logits


class NeedsSharding(GPT):
    """Fails on the host, as a layer that needs a GPU does."""

    def forward(self, tokens):
        assert is_sharded(self), "no kernel for this device"
        return super().forward(tokens)


class Noting(GPT):
    """Notes the samples of each pass that it makes before it is sharded. In eval mode it reads its head's weight."""

    def forward(self, tokens):
        if not is_sharded(self):
            with open(f"whole{torch.distributed.get_rank()}.txt", "a") as file:
                print(len(tokens), file=file)
        return super().forward(tokens) + (0 if self.training else self.head.weight.mean())


def is_sharded(model):
    return any(isinstance(layer, FSDPModule) for layer in model.modules())


class Accumulating(Net):
    """Before each training pass it notes whether the passes so far have left their gradient in the shards."""

    def forward(self, images):
        if self.training:
            with open(f"reduced{torch.distributed.get_rank()}.txt", "a") as file:
                print(int(self.backbone[1].weight.grad is not None), end="", file=file)
        return super().forward(images)
