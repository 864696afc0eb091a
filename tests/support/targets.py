"""Data with each kind of target, and tasks and metrics as a user would write them."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from runner import Output
from runner.data.images.digits import Digits
from tests.support.parts import blobs


def skewed(split, size=None):
    """Digits with twenty of each even class to one of each odd class."""
    images, labels = Digits(split).tensors
    each = 100 if split == "train" else 20
    kept = torch.cat([(labels == c).nonzero()[: each // 20 if c % 2 else each, 0] for c in range(10)]).sort()[0]
    return TensorDataset(images[kept[:size]], labels[kept[:size]])


def relabelled(kind, size=24):
    images, labels = blobs(size)
    marked = torch.arange(size) % 4 == 0
    targets = {
        "hot": (images.flatten(1)[:, :3] > 0).float(),
        "hot_integers": (images.flatten(1)[:, :3] > 0).long(),
        "values": images.flatten(1)[:, :2],
        "column": images.flatten(1)[:, :1],
        "soft": F.one_hot(labels) * 0.7 + 0.1,
        "two": labels % 2,
        "void": labels.masked_fill(marked, 255),
        "minus": labels.masked_fill(marked, -100),
    }
    if kind == "dict":
        return [{"image": x, "label": y, "id": y, "name": "a"} for x, y in zip(images, labels, strict=True)]
    return TensorDataset(images, labels, labels) if kind == "triple" else TensorDataset(images, targets[kind])


def data(kind):
    node = f"{{_target_:{__name__}.relabelled,kind:{kind}}}"
    return ["~data.train", "~data.val", f"+data.train={node}", f"+data.val={node}"]


class Wrapped(nn.Linear):
    def __init__(self, form):
        super().__init__(16, 3)
        self.form = form

    def forward(self, images):
        y = super().forward(images.flatten(1))
        return {"plain": y, "dict": {"logits": y, "more": 0}, "tuple": (y, 0), "odd": {"a": y, "b": y}}[self.form]


def predicting(model, batch):
    logits = model(batch[0])
    return Output({"loss": F.cross_entropy(logits, batch[1])}, predictions=logits.argmax(1), targets=batch[1])


def silent(model, batch):
    return Output({"loss": F.cross_entropy(model(batch[0]), batch[1])})


def smoothed(model, batch, label_smoothing):
    return Output({"loss": F.cross_entropy(model(batch[0]), batch[1], label_smoothing=label_smoothing)})
