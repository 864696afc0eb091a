"""Inputs for the torchmetrics that cannot take a flat row for each pixel or token."""

import inspect
import re

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from runner.tasks.conventions import IGNORED

_SEVERAL_REFERENCES = {"BLEUScore", "CHRFScore", "ExtendedEditDistance", "ROUGEScore", "TranslationEditRate"}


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


def takes_text(metric: Metric) -> bool:
    """Whether it is one of torchmetrics' text metrics, or the annotations of its `update` ask for strings."""
    if _of_package(metric, "torchmetrics.text."):
        return not _of_package(metric, "torchmetrics.text.perplexity")
    first = next(iter(inspect.signature(metric.update).parameters.values()), None)
    words = set(re.findall(r"\w+", str(first and first.annotation).lower()))
    return "str" in words and not words & {"tensor", "dict", "mapping"}


def texts_for(metric: Metric, answers: list[str], references: list[str]) -> tuple[object, object]:
    """In the form that `metric` needs."""
    kinds = {kind.__name__ for kind in type(metric).__mro__}
    if "SQuAD" in kinds:
        return (
            [{"id": str(number), "prediction_text": text} for number, text in enumerate(answers)],
            [{"id": str(number), "answers": {"text": [text]}} for number, text in enumerate(references)],
        )
    return answers, [[text] for text in references] if kinds & _SEVERAL_REFERENCES else references


def _of_package(metric: nn.Module, name: str) -> list[nn.Module]:
    return [part for part in metric.modules() if any(kind.__module__.startswith(name) for kind in type(part).__mro__)]


def _one_hot(logits: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    has_labels = (masks != IGNORED).flatten(1).any(1)
    found, masks = logits.argmax(1)[has_labels], masks[has_labels]
    classes = torch.arange(logits.shape[1], device=masks.device).view(-1, *[1] * (masks.ndim - 1))
    return (found.masked_fill(masks == IGNORED, IGNORED)[:, None] == classes).long(), (masks[:, None] == classes).long()
