"""Tasks that read schedules, and a model with a teacher."""

import copy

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
