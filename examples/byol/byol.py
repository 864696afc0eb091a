"""BYOL, with a linear probe that learns beside it and sends no gradient back."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from runner import Output


def block(inputs, outputs, stride):
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, outputs))


class BYOL(nn.Module):
    def __init__(self, num_classes: int):
        super().__init__()
        encoder = nn.Sequential(*block(1, 16, 2), *block(16, 32, 2), *block(32, 128, 2))
        encoder.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        self.online = nn.Sequential(encoder, mlp(128, 64))
        self.predictor = mlp(64, 64)
        self.teacher = copy.deepcopy(self.online)
        self.probe = nn.Sequential(nn.BatchNorm1d(128, affine=False), nn.Linear(128, num_classes))

    def forward(self, images):
        return self.probe(self.online[0](images).detach())


def view(images):
    """Each image zoomed, moved, mirrored and lit at random."""
    zoom, mirror, light, *shift = torch.rand(5, len(images), device=images.device)
    zoom = 0.7 + 0.3 * zoom
    warp = torch.diag_embed(torch.stack([zoom * (mirror - 0.5).sign(), zoom], 1))
    warp = torch.cat([warp, 0.4 * (torch.stack(shift, 1)[..., None] - 0.5)], 2)
    moved = F.grid_sample(images, F.affine_grid(warp, images.shape, False), align_corners=False)
    return moved * (0.6 + 0.8 * light)[:, None, None, None]


def loss(model, batch):
    views = torch.cat([view(batch[0]), view(batch[0])])
    with torch.no_grad():
        targets = model.teacher(views).roll(len(batch[0]), 0)
    return Output({"loss": 2 - 2 * F.cosine_similarity(model.predictor(model.online(views)), targets).mean()})
