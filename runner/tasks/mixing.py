"""Mixup and CutMix, within one forward pass.

The draws are tensors from torch's generator, which is seeded for each step and rank.
"""

import torch
from torch import Tensor
from torch.distributions import Beta
from torch.nn import functional as F

from runner.errors import ConfigError


def check_mixable(inputs: object, labels: Tensor, cutmix: float) -> None:
    is_float = isinstance(inputs, Tensor) and inputs.is_floating_point()
    if not is_float or labels.ndim != 1 + labels.is_floating_point():
        raise ConfigError("task.mixup and task.cutmix need one input of floats and one label a sample. Set them to 0.")
    if cutmix and isinstance(inputs, Tensor) and inputs.ndim != 4:
        raise ConfigError("task.cutmix needs images of shape (C, H, W). Set it to 0, and use task.mixup.")


def mixed(inputs: Tensor, mixup: float, cutmix: float) -> tuple[Tensor, Tensor]:
    """Each input mixed with the one before it, and the share that is its own. With both, a coin chooses."""
    kept = _share(mixup) if not cutmix else _outside_box(_share(cutmix), *inputs.shape[-2:])
    if mixup and cutmix:
        kept = torch.where(torch.rand(()) < 0.5, _share(mixup), kept)
    # A blocking copy would make the host wait at every step. MPS may read the source after it is freed.
    kept = kept.to(inputs.device, non_blocking=not inputs.is_mps)
    return torch.lerp(inputs.roll(1, 0), inputs, kept.to(inputs.dtype)), kept.mean()


def mixed_labels(labels: Tensor, share: Tensor, classes: int) -> Tensor:
    rows = (labels if labels.is_floating_point() else F.one_hot(labels, classes)).float()
    return torch.lerp(rows.roll(1, 0), rows, share)


def _share(alpha: float) -> Tensor:
    return Beta(torch.tensor(float(alpha)), torch.tensor(float(alpha)), validate_args=False).sample()


def _outside_box(share: Tensor, height: int, width: int) -> Tensor:
    """1 outside a box around a random point, which leaves `share` of the image unless it crosses the edge."""
    rows, columns = (
        ((torch.arange(size) + 0.5) / size - torch.rand(())).abs() < (1 - share).sqrt() / 2 for size in (height, width)
    )
    return 1 - (rows[:, None] & columns).float()
