"""Comparing with the weights in tests/stored/, whose last bits depend on the CPU and on the build of torch."""

import hashlib
from functools import cache

import torch
from torch.nn import functional as F

from tests.support.runs import assert_close, weights

RELEASED_KERNELS = "05f6a870a2e74ead"  # where the stored runs were made


@cache
def kernels():
    """A checksum of plain PyTorch's rounding. It runs nothing of runner's, so no fault there can loosen a test."""
    generator, checksum = torch.Generator().manual_seed(0), hashlib.sha256()
    for rows, width, outputs in ((12, 5, 8), (32, 64, 4), (8, 4, 10), (32, 4, 257), (64, 72, 16)):
        shapes = ((rows, width), (outputs, width), (2, 3, rows, rows), (8, 3, 3, 3))
        x, w, images, filters = leaves = [torch.randn(s, generator=generator, requires_grad=True) for s in shapes]
        hidden = F.gelu(F.layer_norm(F.linear(x, w), [outputs]))
        attended = F.scaled_dot_product_attention(*[hidden[None, None]] * 3, is_causal=True)[0, 0]
        maps = F.conv2d(images.contiguous(memory_format=torch.channels_last), filters, stride=2, padding=1)
        maps = F.batch_norm(maps, None, None, training=True)
        loss = F.cross_entropy(attended, torch.arange(rows) % outputs) + maps.sigmoid().sqrt().mean()
        for tensor in (attended, maps, *torch.autograd.grad(loss, leaves)):
            checksum.update(tensor.detach().numpy().tobytes())
    return checksum.hexdigest()[:16]


def rounds_as_released():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    is_exact = kernels() == RELEASED_KERNELS
    torch.set_num_threads(threads)
    return is_exact


def assert_released_weights(run, unbroken):
    """The same bits where the kernels round as they did for the release, and else the same to rounding."""
    assert_close(weights(run), weights(unbroken), 0 if rounds_as_released() else 1e-5)
