"""Models, tasks and datasets with one mistake each, and unusual ones that have none."""

import itertools
from pathlib import Path
from shutil import copyfile

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from runner import Output
from tests.support.samples import write_folder

VOCABULARY, WIDTH = 11, 16


def points(size=48, seed=0, scale=1.0):
    x = torch.randn(size, 4, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x * scale, x[:, 0, :3].argmax(1))


def numbers(size=48, seed=0):
    x = points(size, seed).tensors[0]
    return TensorDataset(x, x.sum((1, 2)))


def tokens(size=48, seed=0, shift=1):
    text = torch.randint(VOCABULARY, (size, 10), generator=torch.Generator().manual_seed(seed))
    return TensorDataset(text[:, :9], text[:, shift : 9 + shift])


class Net(nn.Module):
    """`between` gets the model and features of shape (N, 4, WIDTH)."""

    def __init__(self, between=lambda self, x: x, outputs=3, **layers):
        super().__init__()
        self.body, self.head, self.between = nn.Linear(6, WIDTH), nn.Linear(4 * WIDTH, outputs), between
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.head(self.between(self, self.body(x)).flatten(1))


def with_layer(layer):
    return Net(lambda self, x: self.extra(x), extra=layer)


class Language(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.embed, self.mixer, self.head = nn.Embedding(VOCABULARY, WIDTH), mixer, nn.Linear(WIDTH, VOCABULARY)

    def forward(self, text):
        return self.head(self.mixer(self.embed(text)))


class Attention(nn.Module):
    """A residual branch that starts at zero. Each position sees so many `ahead`."""

    def __init__(self, ahead=0, dropout=0.0):
        super().__init__()
        self.qkv, self.gate = nn.Linear(WIDTH, 3 * WIDTH), nn.Parameter(torch.zeros(()))
        self.ahead, self.dropout = ahead, dropout

    def forward(self, x):
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril(self.ahead)
        return x + self.gate * F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), mask, dropout_p=self.dropout)


class Encoder(nn.TransformerEncoderLayer):
    """It has time as its first axis."""

    def __init__(self):
        super().__init__(WIDTH, 2, WIDTH)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return super().forward(x.transpose(0, 1), mask).transpose(0, 1)


class Centred(nn.Conv1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Noise(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn_like(x)


class Variational(nn.Linear):
    def forward(self, x):
        return x + torch.randn_like(x) * super().forward(x).sigmoid()


class Experts(nn.Module):
    """More than a few batches can choose."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 64)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(64))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        result = torch.zeros_like(x)
        for number in chosen.unique():
            result[chosen == number] = self.experts[number](x[chosen == number])
        return x + result * weights[..., None]


def zeros(depth):
    """Each layer gets a gradient only once the one after it has moved."""
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(depth)))
    for parameter in layers.parameters():
        nn.init.zeros_(parameter)
    return layers


class WarmingUp(nn.Module):
    calls = itertools.count(1)

    def forward(self, x):
        return x * (1 - 0.5 / next(self.calls)) if self.training else x


class Forgetful:
    def __init__(self):
        self.steps = 0

    def __call__(self, model, batch):
        self.steps += model.training
        return Output({"loss": F.cross_entropy(model(batch[0]), batch[1]) * self.steps})

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = 0


class Unseeded(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.default_rng().normal(), y


def loss_of(function):
    return lambda model, batch: Output({"loss": function(model(batch[0]), batch[1])})


def squared_error(outputs, targets):
    return ((outputs - targets) ** 2).mean()


def next_token(model, batch):
    return Output({"loss": F.cross_entropy(model(batch[0])[:, :-1].transpose(1, 2), batch[0][:, 1:])})


def in_batch_negatives(model, batch):
    one, other = (F.normalize(model(batch[0] + torch.randn_like(batch[0]))) for _ in range(2))
    return Output({"loss": F.cross_entropy(one @ other.T / 0.001, torch.arange(len(one)))})


def ranking(outputs, targets):
    return (F.softplus(outputs - outputs[:, 0]) * (targets[:, None] < targets)).mean()


def trained():
    model = nn.Sequential(nn.Flatten(), nn.Linear(24, 3))
    model[1].weight.data = 50 * torch.eye(3, 24)
    return model


def with_copies(held, train, count):
    held.tensors[0][5 : 5 + count] = train.tensors[0][20 : 20 + count]
    return held


def copied_file():
    write_folder("photos/train")
    for folder in sorted(Path("photos/train").iterdir()):
        (val := Path("photos/val", folder.name)).mkdir(parents=True)
        first, second = sorted(folder.iterdir())[:2]
        second.rename(val / second.name)
    copyfile(first, val / f"again{first.suffix}")
    return ["data=image_folder", "data.root=photos", "data.size=8", "model=mlp"]


def categories(size, seed):
    x = torch.randint(2, (size, 4), generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x.float(), x[:, 0])
