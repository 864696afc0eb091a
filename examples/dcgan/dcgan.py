"""A DCGAN for 28x28 images."""

import torch
from torch import nn
from torch.nn import functional as F

from runner import Output


class DCGAN(nn.Module):
    def __init__(self, noise: int, width: int):
        super().__init__()
        self.noise = noise
        self.generator = nn.Sequential(
            *(nn.ConvTranspose2d(noise, 2 * width, 7, bias=False), nn.BatchNorm2d(2 * width), nn.ReLU()),
            *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.ConvTranspose2d(width, 1, 4, 2, 1), nn.Sigmoid()),
        )
        self.critic = nn.Sequential(
            *(nn.Conv2d(1, width, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False), nn.BatchNorm2d(2 * width), nn.LeakyReLU(0.2)),
            nn.Conv2d(2 * width, 1, 7),
        )

    def forward(self, like):
        """As many new images as `like` has."""
        return self.generator(torch.randn(len(like), self.noise, 1, 1, device=like.device))


def critic_loss(model, batch):
    real, fake = model.critic(batch[0]), model.critic(model(batch[0]))
    return Output({"real": F.softplus(-real).mean(), "fake": F.softplus(fake).mean()})


def generator_loss(model, batch):
    return Output({"loss": F.softplus(-model.critic(model(batch[0]))).mean()})


def frechet(first, second):
    """The Fréchet distance between two sets of images, over their pixels at half the size."""
    a, b = (F.avg_pool2d(images, 2).flatten(1).double() for images in (first, second))
    overlap = torch.linalg.eigvals(a.T.cov() @ b.T.cov()).real.clamp(min=0).sqrt().sum()
    return (a.mean(0) - b.mean(0)).square().sum() + a.var(0).sum() + b.var(0).sum() - 2 * overlap


def quality(model, batch, run):
    """For validation."""
    fake = model(batch[0])
    run.log("samples", fake[:64])
    return Output({"distance": frechet(fake, batch[0])})
