"""Users' batches and state in forms that are easy to leave on the wrong device."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate

from runner import Output

Pair = namedtuple("Pair", "images labels")


class Fields(dict):
    def __init__(self, images, labels):
        super().__init__(images=images, labels=labels)

    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Encoding(UserDict):
    def __init__(self, images, labels):
        super().__init__(images=images, labels=labels)

    images = property(lambda self: self["images"])
    labels = property(lambda self: self["labels"])


@dataclass(frozen=True, slots=True)
class Frozen:
    images: torch.Tensor
    labels: torch.Tensor


class Moving:
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def to(self, device):
        return Moving(self.images.to(device), self.labels.to(device))


KINDS = {kind.__name__: kind for kind in (Pair, Fields, Encoding, Frozen, Moving, SimpleNamespace)}


class Collate:
    def __init__(self, kind):
        self.kind = KINDS[kind]

    def __call__(self, items):
        images, labels = default_collate(items)
        return self.kind(images=images, labels=labels)


def by_field(model, batch):
    return Output({"loss": F.cross_entropy(model(batch.images), batch.labels)})


def packed(items):
    rows = [image[0, : 2 + label] for image, label in items]
    return pack_sequence(rows, enforce_sorted=False), torch.tensor([label for _, label in items])


class LastRow(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, sequences):
        assert sequences.batch_sizes.is_cpu
        padded, _ = nn.utils.rnn.pad_packed_sequence(sequences)
        return self.head(padded.sum(0))


def on_sequences(model, batch):
    return Output({"loss": F.cross_entropy(model(batch[0]), batch[1])})


class Centre:
    """A task with a running mean on the model's device, and a generator whose state must stay on the host."""

    def __init__(self):
        self.mean, self.generator = None, torch.Generator().manual_seed(0)

    def __call__(self, model, batch):
        images, labels = batch
        logits = model(images)
        centred = logits if self.mean is None else logits - self.mean
        if model.training:
            share = float(torch.rand((), generator=self.generator))
            self.mean = share * centred.detach().mean(0)
        return Output({"loss": F.cross_entropy(centred, labels)})

    def state_dict(self):
        return {"means": [self.mean], "generator": self.generator.get_state()}

    def load_state_dict(self, state):
        (self.mean,) = state["means"]
        self.generator.set_state(state["generator"])


class Pull:
    """A callback that pulls the head towards its own average."""

    average = None

    @torch.no_grad()
    def after_step(self, run):
        weight = run.model.head.weight
        self.average = weight.clone() if self.average is None else self.average.lerp(weight, 0.5)
        weight.lerp_(self.average, 0.1)

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


def ignoring(model, batch):
    """Its mean is NaN in a pass in which no label counts, and so is that mean's gradient."""
    images, labels = batch
    counted = labels == 2
    total = (F.cross_entropy(model(images), labels, reduction="none") * counted).sum()
    return Output({"loss": total / counted.sum()}, count=counted.sum())
