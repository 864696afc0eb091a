"""Tasks that make their own samples, and datasets that change during training."""

import json

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset

import runner
from tests.support.parts import Blobs


class Sine:
    """Fits a sine at points that it draws, and keeps the batches that it was given."""

    def __init__(self):
        self.given = []

    def __call__(self, model, samples):
        self.given.append(samples)
        x = torch.rand(samples, 1, device=next(model.parameters()).device) * 6
        return runner.Output({"loss": F.mse_loss(model(x), x.sin())})


def drawing(model, batch):
    """Classifies blobs that it draws, or those of a validation set."""
    if isinstance(batch, int):
        labels = torch.randint(3, (batch,), device=next(model.parameters()).device)
        batch = torch.randn(batch, 1, 4, 4, device=labels.device) + labels[:, None, None, None], labels
    return runner.Output({"loss": F.cross_entropy(model(batch[0]), batch[1])})


def curve():
    return nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))


SOURCE = torch.linspace(-3, 3, 400).sin().mul(40).cos()[:, None] * 3  # points that a pool takes from


def line():
    return nn.Linear(1, 1)


def noting(model, batch, run):
    """Regression that writes down the inputs that each rank trains on."""
    x, y = batch
    if model.training:
        with open(run.directory / f"seen{run.group.rank}", "a") as file:
            file.write(json.dumps([run.step, x.flatten().tolist()]) + "\n")
    return runner.Output({"loss": F.mse_loss(model(x), y)})


class Pool:
    """The points that have been labelled so far."""

    def __init__(self, size=10, noise=0.0):
        self.chosen, self.noise, self.reads = list(range(size)), noise, 0

    def __len__(self):
        return len(self.chosen)

    def __getitem__(self, index):
        self.reads += 1
        x = SOURCE[self.chosen[index]]
        return x + self.noise * torch.randn(1), x.sin()

    @property
    def sample_weights(self):
        return [1.0 + (number + len(self)) % 3 for number in self.chosen]

    def grow(self, model):
        """Label the three points at which the model is worst."""
        with torch.no_grad():
            errors = (model(SOURCE.to(next(model.parameters()).device)).cpu() - SOURCE.sin()).abs().flatten()
        errors[self.chosen] = -1
        self.chosen += errors.topk(3).indices.tolist()

    def state_dict(self):
        return {"chosen": self.chosen, "reads": self.reads}

    def load_state_dict(self, state):
        self.chosen, self.reads = list(state["chosen"]), state["reads"]


class Grow:
    def after_step(self, run):
        if run.step % 2 == 0:
            run.train_set.grow(run.model)


class GrowOnLeader:
    def after_step(self, run):
        run.train_set.chosen += [0] * run.group.leader


class Rollouts(IterableDataset):
    """A walk that the model steers."""

    def __init__(self, model=None, length=None, noise=0.0):
        self.model, self.length, self.noise, self.x, self.done = model, length, noise, torch.ones(1), 0

    def at_start(self, run):
        self.model = run.model

    def __iter__(self):
        with torch.no_grad():
            while self.done != self.length:
                steered = self.model(self.x.to(next(self.model.parameters()).device)).cpu()
                self.x = (self.x + 1 + steered.tanh() + self.noise * torch.randn(1)) % 3
                self.done += 1
                yield self.x, self.x.sin()
        self.done = 0

    def state_dict(self):
        return {"x": self.x, "done": self.done}

    def load_state_dict(self, state):
        self.x, self.done = state["x"], state["done"]


class Late(Rollouts):
    """It counts a sample only after giving it, so its state is one behind."""

    def __iter__(self):
        while True:
            yield torch.tensor([self.done / 50]), torch.zeros(1)
            self.done += 1


class Relabelled(Blobs):
    """Images that join one by one, with labels that change."""

    def __init__(self, size=20):
        super().__init__(size + 40, noise=0.1)
        self.classes, self.first, self.steps = ["a", "b", "c"], size, 0

    def __len__(self):
        return self.first + min(self.steps, 40)

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, (label + self.steps // 5) % 3

    def after_step(self, run):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
