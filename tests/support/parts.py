"""Components as a user would write them."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from runner import Output


def blobs(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(size) % 3
    return torch.randn(size, 1, 4, 4, generator=generator) + labels[:, None, None, None] - 1, labels


class Blobs:
    """With `noise`, it draws from all three generators. With `journal`, it writes down each index read."""

    def __init__(self, size, seed=0, noise=0.0, journal=None, delay=0.0):
        self.images, self.labels = blobs(size, seed)
        self.noise, self.journal, self.delay = noise, journal, delay

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if self.journal:
            with open(self.journal, "a") as file:
                print(index, file=file)
        if self.delay:
            time.sleep(self.delay)
        jitter = torch.randn(1, 4, 4) + np.random.rand() + random.random() if self.noise else 0
        return self.images[index] + self.noise * jitter, int(self.labels[index])


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size, **_):
        self.size = size

    def __iter__(self):
        return zip(*blobs(self.size), strict=True)


class Net(nn.Module):
    def __init__(self, dropout=0.0, batch_norm=False, unused=False, classes=3, fail=False):
        super().__init__()
        if fail:
            raise RuntimeError("this model is out of order")
        norm = [nn.BatchNorm1d(8)] if batch_norm else []
        self.backbone = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), *norm, nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(8, classes)
        self.spare = nn.Linear(2, 2) if unused else None

    def forward(self, images):
        return self.head(self.backbone(images))


class ByRank(Net):
    """In training each rank takes another path."""

    def __init__(self, skips=False):
        super().__init__()
        self.paths, self.skips = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]), skips

    def forward(self, images):
        rank = torch.distributed.get_rank() if self.training and torch.distributed.is_initialized() else 0
        logits = super().forward(images)
        return logits if self.skips and rank else self.paths[rank](logits)


class Jittering(Net):
    def forward(self, images):
        return super().forward(images * random.uniform(0.2, 1.8) if self.training else images)


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.more, self.head = nn.Conv2d(1, 4, 2), nn.Conv2d(4, 4, 2), nn.Linear(16, 3)

    def forward(self, images):
        return self.head(self.more(self.conv(images)).view(len(images), -1))


class TrainingOnly(Net):
    def forward(self, images):
        assert self.training
        return super().forward(images)


class Branching(Net):
    def forward(self, images):
        return super().forward(images if images.sum() > 0 else images * 0.5)


class Replacing(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, images):
        if self.training:
            self.seen = self.seen + 1
        return super().forward(images)


class Hooked(Net):
    def __init__(self):
        super().__init__()
        self.head.weight.register_hook(lambda gradient: gradient / 2)


class TracingOnly:
    """Leaves out torch.compile's slow code generation, in a process of the run's own."""

    def at_start(self, run):
        from torch import _dynamo, _inductor

        # A model that is compiled alone has been wrapped by now, and calls this at its first pass.
        _inductor.compile = lambda graph, inputs, options: _dynamo.lookup_backend("aot_eager")(graph, inputs)
        compile_ = torch.compile
        torch.compile = lambda function, options=None, **rest: compile_(function, **rest | {"backend": "aot_eager"})


def two_losses(model, batch):
    """It calls the model's parts, and draws from NumPy."""
    images, labels = batch
    features = model.backbone(images)
    losses = {"fit": F.cross_entropy(model.head(features), labels), "size": 0.1 * features.square().mean()}
    return Output(losses, {"draw": np.random.rand()})


def only_nonzero(model, batch):
    """Its count is not the number of samples."""
    images, labels = batch
    count = (labels != 0).sum()
    total = F.cross_entropy(model(images), labels, ignore_index=0, reduction="sum")
    return Output({"loss": total / count.clamp(min=1)}, count=count)


def halving(step, lr, every):
    return lr * 0.5 ** (step // every)


def doubled(items):
    images, labels = torch.utils.data.default_collate(items)
    return images * 2, labels


class Trip:
    """After `at` updates, once per run directory, on one rank: send a signal, raise, hang or spoil the weights."""

    def __init__(self, at, action="SIGTERM", rank=0, always=False):
        self.at, self.action, self.rank, self.always = at, action, rank, always

    def after_step(self, run):
        mark = run.directory / f"tripped-{self.at}-{self.rank}"
        if run.step != self.at or run.group.rank != self.rank or (mark.exists() and not self.always):
            return
        mark.touch()
        if self.action == "raise":
            raise ValueError("tripped on purpose")
        if self.action == "hang":
            time.sleep(300)
        elif self.action == "spoil":
            next(run.model.parameters()).data.fill_(float("nan"))
        else:
            os.kill(os.getpid(), getattr(signal, self.action))


class Pace:
    def __init__(self, seconds):
        self.seconds = seconds

    def after_step(self, run):
        time.sleep(self.seconds)


class Census:
    """Writes down which processes train in a directory, and counts what it has seen across resumes."""

    def __init__(self):
        self.steps = self.validations = 0

    def at_start(self, run):
        with Path(run.directory, "pids").open("a") as file:
            print(os.getpid(), file=file)

    def after_step(self, run):
        self.steps += 1

    def after_validation(self, run):
        self.validations += 1

    def at_end(self, run):
        if run.group.leader:
            Path(run.directory, "census").write_text(f"{self.steps} {self.validations}")

    def state_dict(self):
        return {"steps": np.int64(self.steps), "validations": self.validations}

    def load_state_dict(self, state):
        vars(self).update(state)


class Unsaveable(Census):
    def state_dict(self):
        return {"where": Path()}


class BrokenLogger:
    def scalars(self, step, values):
        raise ConnectionError("the service is away")


class SetMomentum:
    def __init__(self, at, momentum):
        self.at, self.momentum = at, momentum

    def after_step(self, run):
        if run.step == self.at:
            for group in run.optimizer.param_groups:
                group["momentum"] = self.momentum


class Noisy:
    """A callback that adds noise from all three generators to the head. At `fails_at` it draws and raises, once."""

    def __init__(self, method="after_step", fails_at=None, rank=0):
        self.fails_at, self.rank = fails_at, rank
        setattr(self, method, self.add_noise)

    def add_noise(self, run):
        noise = torch.rand(()) + np.random.rand() + random.random()
        mark = run.directory / "raised"
        if (run.step, run.group.rank) == (self.fails_at, self.rank) and not mark.exists():
            mark.touch()
            raise ValueError("tripped on purpose")
        run.model.head.weight.data[0] += noise / 100


class Shrink:
    """A callback that changes the weights after they were validated."""

    def __init__(self, method):
        setattr(self, method, self.shrink)

    def shrink(self, run):
        if run.step == run.clock.total_steps and run.group.leader:
            run.model.head.weight.data /= 3


class WithSparse(Net):
    """With `embedded`, it has a sparse gradient. Without, it only has a layer of that name."""

    def __init__(self, embedded):
        super().__init__()
        self.sparse = nn.Embedding(4, 3, sparse=True) if embedded else nn.Linear(3, 3)

    def forward(self, images):
        logits = super().forward(images)
        rows = (images.flatten(1)[:, :3] > 0).sum(1)
        return logits + self.sparse(rows if isinstance(self.sparse, nn.Embedding) else logits)
