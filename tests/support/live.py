"""Tasks that make their own samples, and datasets that change during training."""

import torch
from torch import nn
from torch.nn import functional as F

import runner


class Sine:
    """Fits a sine at points that it draws, and keeps the batches that it was given."""

    def __init__(self):
        self.given = []

    def __call__(self, model, samples):
        self.given.append(samples)
        x = torch.rand(samples, 1, device=next(model.parameters()).device) * 6
        return runner.Output({"loss": F.mse_loss(model(x), x.sin())})


def curve():
    return nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
