"""Tasks that read schedules, and a model with a teacher."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from runner import Output
from tests.support.parts import Net


def weighted(model, batch, run):
    loss = F.cross_entropy(model(batch[0]), batch[1])
    return Output({"loss": run.values["beta"] * loss}, {"beta": run.values["beta"]})


class Pair(nn.Module):
    def __init__(self, batch_norm=False):
        super().__init__()
        self.student = Net(batch_norm=batch_norm)
        self.teacher = copy.deepcopy(self.student)
        nn.init.zeros_(self.teacher.head.weight)


def distil(model, batch, spoil=None, run=None):
    scores = model.student(batch[0])
    loss = F.cross_entropy(scores, batch[1]) + F.mse_loss(scores, model.teacher(batch[0]).detach())
    return Output({"loss": loss * float("nan") if model.training and run.step == spoil else loss})


def parabola(model, batch):
    """Its curvature is 2, so plain SGD is fastest at a rate of 0.5 and diverges above 1."""
    return Output({"loss": sum(parameter.square().sum() for parameter in model.parameters())})


def inverse(tick):
    return 1 / (1 + tick)


def taught(model, batch, run):
    return Output({"loss": F.mse_loss(model(batch[0]), run.frozen["teacher"](batch[0]))})


def beside_base(model, batch, run):
    """The base is asked both before and after the pass that has gradients."""
    with torch.no_grad(), run.adapter_off():
        before = model(batch[0])
    scores = model(batch[0])
    with run.adapter_off():
        after = model(batch[0])
    return Output({"loss": F.cross_entropy(scores, batch[1]) + F.mse_loss(scores, (before + after) / 2)})


class Asking:
    """Keeps the teacher in an attribute, and logs an answer of it."""

    def at_start(self, run):
        self.teacher = run.frozen["teacher"]

    def after_step(self, run):
        run.log("answer", self.teacher(torch.full((1, 16), run.step / 10, device=run.group.device)).sum().item())
