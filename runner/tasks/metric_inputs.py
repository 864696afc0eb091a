"""Inputs for the torchmetrics that cannot take a flat row for each pixel or token."""

import torch
from torch import Tensor, nn

from runner.tasks.conventions import IGNORED


def shaped_for(metric: nn.Module, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor] | None:
    """A task's logits and labels in the form that `metric` needs, or None if rows will do."""
    if parts := _of_package(metric, "torchmetrics.segmentation."):
        for part in parts:  # Only this format can leave a pixel out, as one of no class. The results are the same.
            part.input_format = "one-hot"  # type: ignore[assignment]
        return _one_hot(logits, labels)
    if _of_package(metric, "torchmetrics.text.perplexity"):
        kept = labels != IGNORED
        return logits[kept][None], labels[kept][None].long()
    return None


def _of_package(metric: nn.Module, name: str) -> list[nn.Module]:
    return [part for part in metric.modules() if any(kind.__module__.startswith(name) for kind in type(part).__mro__)]


def _one_hot(logits: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    has_labels = (masks != IGNORED).flatten(1).any(1)
    found, masks = logits.argmax(1)[has_labels], masks[has_labels]
    classes = torch.arange(logits.shape[1], device=masks.device).view(-1, *[1] * (masks.ndim - 1))
    return (found.masked_fill(masks == IGNORED, IGNORED)[:, None] == classes).long(), (masks[:, None] == classes).long()
