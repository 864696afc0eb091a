"""Users' tasks, evaluators and callbacks that use `run`, or that fail."""

import json
import sys
from pathlib import Path
from typing import ClassVar

import torch
import torch.distributed as dist
from torch.nn import functional as F

from runner import Output
from runner.data.images.digits import Digits
from tests.support.parts import Blobs, Net


def similarity_loss(features, labels):
    """A contrastive loss, in which every row depends on all the others."""
    same = (labels[:, None] == labels).float()
    return F.cross_entropy(features @ features.T, same / same.sum(1, keepdim=True))


def contrastive(model, batch, run):
    images, labels = batch
    return Output({"loss": similarity_loss(run.gather(model(images)), run.gather(labels))})


def reducing(model, batch):
    images, labels = batch
    ranks = torch.ones(())
    dist.all_reduce(ranks)
    return Output({"loss": F.cross_entropy(model(images), labels)}, {"ranks": ranks})


class ReducingNet(Net):
    def forward(self, images):
        dist.all_reduce(torch.ones(()))
        return super().forward(images)


def logging_task(model, batch, weight, *, run):
    images, labels = batch
    run.log("seen", torch.tensor(run.step * weight + run.group.rank))
    return Output({"loss": F.cross_entropy(model(images), labels)})


class Stop:
    def __init__(self, at, rank=0):
        self.at, self.rank = at, rank

    def after_step(self, run):
        if run.step == self.at and run.group.rank == self.rank:
            run.stop("good enough")

    def at_end(self, run):
        found = run.weights()
        if run.group.leader:
            torch.save(found, run.directory / "seen.pt")


class Broken:
    """Fails in `method` after `at` updates, on one rank, while the file `broken` exists."""

    def __init__(self, method, at, rank=0):
        self.at, self.rank = at, rank
        setattr(self, method, self.fail)

    def fail(self, run):
        run.log("reached", run.group.rank)
        if run.step == self.at and run.group.rank == self.rank and Path("broken").exists():
            raise KeyError("a slip")


class Counting:
    """An evaluator that needs more samples than one batch has, and fails in the same way as `Broken`."""

    def __init__(self, at, rank):
        self.broken, self.hits = Broken("check", at, rank), []

    def update(self, model, batch, samples, run):
        self.broken.check(run)
        self.hits += (model(batch[0]).argmax(1) == batch[1]).tolist()

    def state(self):
        return self.hits

    def compute(self, states, run):
        hits = [hit for state in states for hit in state]
        if len(hits) < 20:
            raise ValueError("too few samples")
        run.log("samples", len(hits))
        return {"accuracy": sum(hits) / len(hits)}


class Evaluated:
    def __init__(self, at=None, rank=0):
        self.at, self.rank, self.calls = at, rank, 0

    def __call__(self, model, batch):
        self.calls += model.training
        return Output({"loss": F.cross_entropy(model(batch[0]), batch[1])})

    def evaluator(self):
        return Counting(self.at, self.rank)


class Remembering:
    """Its loss depends on how often it has been called."""

    calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        return Output({"loss": F.cross_entropy(model(batch[0]), batch[1]) / self.calls})

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Stopping(Net):
    def __init__(self, then_fail=False):
        super().__init__()
        self.then_fail = then_fail

    def forward(self, images):
        breakpoint()
        if self.then_fail:
            raise IndexError("a bug to look at")
        return super().forward(images)


def in_training_step():
    return sys._getframe(2).f_locals["self"].training and torch.is_grad_enabled()


class Rooted(Net):
    def __init__(self):
        super().__init__()
        self.root = Root()

    def forward(self, images):
        return super().forward(self.root(images))


class Root(torch.nn.Module):
    def forward(self, images):
        return images.sqrt()


def _helper(size):
    raise ValueError(f"no room for {size}")


class Refusing(Net):
    def __init__(self):
        _helper(3)


class Forgetful:
    def after_step(self, run):
        pass

    def state_dict(self):
        return {"count": 1}

    def load_state_dict(self, state):
        self.count = state["counts"]


class Peek:
    def after_validation(self, run):
        run.model.eval()
        torch.save(run.weights(averaged=True), run.directory / "scored.pt")


def masked(model, batch):
    """Its mean is 0/0, with a gradient of NaN, where a pass has only labels of 0."""
    images, labels = batch
    scored = labels != 0
    losses = F.cross_entropy(model(images), labels, reduction="none")
    return Output({"loss": (losses * scored).sum() / scored.sum()}, count=scored.sum())


class Sorted(Blobs):
    """In batches of 12, the first half of each has only labels of 0."""

    def __init__(self, **options):
        super().__init__(**options)
        self.labels = torch.where(torch.arange(len(self)) % 12 < 6, 0, 1 + torch.arange(len(self)) % 2)


class Spoilt(Blobs):
    def __init__(self, value, **options):
        super().__init__(**options)
        self.images[30] = float(value)


def spiking(model, batch, run, at):
    loss = F.cross_entropy(model(batch[0]), batch[1])
    return Output({"loss": loss * (1000 if model.training and run.step == at else 1)})


class Holding:
    def __init__(self):
        self.heads = {"extra": torch.nn.Linear(3, 3)}

    def __call__(self, model, batch):
        return Output({"loss": F.cross_entropy(self.heads["extra"](model(batch[0])), batch[1])})


class Declaring(Evaluated):
    metric_modes: ClassVar = {"val/accuracy": "max"}


class Half(torch.nn.Linear):
    def __init__(self):
        super().__init__(16, 3, dtype=torch.bfloat16)

    def forward(self, images):
        return super().forward(images.flatten(1).bfloat16()).float()


class Trace:
    """Keeps the weights after every step."""

    def after_step(self, run):
        torch.save(run.weights(), run.directory / f"after_{run.step}")


class SpoiltDigits(Digits):
    def __init__(self, split):
        super().__init__(split)
        self.tensors[0][64:96] = float("nan")


class Notes:
    def __init__(self, run):
        self.path = run.directory / "notes"

    def scalars(self, step, values):
        with self.path.open("a") as file:
            print(json.dumps(values), file=file)


class Backwards:
    def __init__(self, dataset):
        self.size = len(dataset)

    def __iter__(self):
        return reversed(range(self.size))

    def __len__(self):
        return self.size


def penalised(model, batch):
    from torch.distributed.tensor import DTensor, Partial

    weight = model.backbone[1].weight
    whole = weight.full_tensor(grad_placements=[Partial("avg")]) if isinstance(weight, DTensor) else weight
    return Output({"loss": F.cross_entropy(model(batch[0]), batch[1]) + 0.1 * whole.square().sum()})
