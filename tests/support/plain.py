"""A plain PyTorch loop over the tiny data, in order: the independent source of expected weights."""

import torch
from torch.nn import functional as F

from tests.support.parts import Net, blobs

PLAIN = ["loader.shuffle=false", "lr_policy=constant"]


def plain_loop(make_optimizer=None, steps=15, before=None, after=None, clip=None, loss_of=None, **options):
    """The model, and each step's loss."""
    torch.manual_seed(0)
    model = Net(**options)
    usual = {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4}
    optimizer = make_optimizer(model) if make_optimizer else torch.optim.SGD(model.parameters(), **usual)
    batches = list(zip(*(tensor.split(12) for tensor in blobs(50)), strict=True))
    losses = []
    for step in range(steps):
        if before:
            before(step, model, optimizer)
        images, labels = batches[step % 5]
        optimizer.zero_grad()
        loss = (loss_of or F.cross_entropy)(model(images), labels)
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(loss.item())
        if after:
            after(model)
    return model, losses
