"""A beta-VAE for 28x28 images."""

import torch
from torch import nn
from torch.nn import functional as F

from runner import Output


class VAE(nn.Module):
    def __init__(self, latent: int, width: int):
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 2 * latent))
        self.decoder = nn.Sequential(
            nn.Linear(latent, width), nn.ReLU(), nn.Linear(width, 784), nn.Unflatten(1, (1, 28, 28))
        )

    def forward(self, images):
        mean, log_variance = self.encoder(images).chunk(2, dim=1)
        return self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp()), mean, log_variance


def loss(model, batch, run):
    images = batch[0]
    logits, mean, log_variance = model(images)
    pixels = F.binary_cross_entropy_with_logits(logits, images, reduction="sum") / len(images)
    kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
    return Output({"pixels": pixels, "weighted_kl": run.values["beta"] * kl}, {"kl": kl, "nats": pixels + kl})


class Samples:
    @torch.no_grad()
    def after_validation(self, run):
        codes = torch.randn(64, run.model.decoder[0].in_features, device=run.group.device)
        run.log("samples", run.model.decoder(codes).sigmoid())
