"""Classification: an item is (input, label), and the model returns logits."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.config.checks import Fraction
from runner.protocols import Output
from runner.tasks.conventions import logits_of, require_task
from runner.tasks.means import Means


class Classification:
    target_kind = "class"
    metric_modes: ClassVar = {"val/accuracy": "max", "val/loss": "min"}

    def __init__(self, label_smoothing: Fraction = 0.0) -> None:
        self.label_smoothing = label_smoothing
        self.classes: list[str] | None = None

    def check_data(self, facts: Mapping[str, Any]) -> None:
        require_task(facts, "classification")
        self.classes = facts.get("classes")

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        logits, labels = _logits_and_labels(model, batch)
        loss = F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
        return Output({"loss": loss}, {"accuracy": _hits(logits, labels).mean(dtype=torch.float32)})

    def evaluator(self) -> Means:
        return Means(_score)

    def predict(self, model: nn.Module, inputs: Tensor) -> list[dict[str, Any]]:
        probabilities, labels = logits_of(model(inputs)).float().softmax(1).max(1)
        return [
            {"class": self.classes[label] if self.classes else label, "probability": probability}
            for label, probability in zip(labels.tolist(), probabilities.tolist(), strict=True)
        ]


def _score(model: nn.Module, batch: Any) -> Output:
    """In double precision, so that the means do not depend on how the samples fell into batches."""
    logits, labels = _logits_and_labels(model, batch)
    exact = torch.float32 if logits.is_mps else torch.float64
    loss = F.cross_entropy(logits.to(exact), labels.to(exact) if labels.is_floating_point() else labels)
    return Output({"loss": loss}, {"accuracy": _hits(logits, labels).mean(dtype=exact)})


def _logits_and_labels(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    inputs, labels = batch
    if labels.dtype != torch.long and not labels.is_floating_point():
        labels = labels.long()
    return logits_of(model(inputs)), labels


def _hits(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.argmax(1) == (labels.argmax(1) if labels.ndim == logits.ndim else labels)
