"""A GAN without noise, so that its passes do not depend on the ranks."""

import torch
from torch import nn
from torch.nn import functional as F

from runner import Output


class Gan(nn.Module):
    def __init__(self, rough=False):
        super().__init__()
        extra = [nn.BatchNorm1d(8), nn.Dropout(0.2)] if rough else []
        self.generator = nn.Sequential(nn.Linear(4, 8), *extra, nn.Tanh(), nn.Linear(8, 16))
        self.critic = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 1))

    def fake(self, images):
        return self.generator(images.flatten(1)[:, :4].sin())


def critic_loss(model, batch):
    real, fake = model.critic(batch[0].flatten(1)), model.critic(model.fake(batch[0]))
    return Output({"real": F.softplus(-real).mean(), "fake": F.softplus(fake).mean()})


def generator_loss(model, batch):
    return Output({"loss": F.softplus(-model.critic(model.fake(batch[0]))).mean()})


def by_hand(batches, steps, every=1, clip=None, generator_from=0):
    torch.manual_seed(0)
    model = Gan()
    critic = torch.optim.Adam(model.critic.parameters(), lr=0.004)
    generator = torch.optim.SGD(model.generator.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    schedules = [torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps) for optimizer in (critic, generator)]
    for step in range(steps):
        due = step % every == 0 and step >= generator_from
        for optimizer, task in [(critic, critic_loss), *[(generator, generator_loss)] * due]:
            model.zero_grad()
            sum(task(model, batches[step % len(batches)]).losses.values()).backward()
            if clip:
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
            optimizer.step()
        for schedule in schedules:
            schedule.step()
    return model.state_dict()
