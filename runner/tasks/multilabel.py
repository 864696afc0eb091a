"""Several classes at once: an item is (input, a 0 or 1 for each class), and the model returns a logit for each."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.config.checks import Share
from runner.errors import ConfigError
from runner.protocols import Output
from runner.tasks.conventions import forward, pair, precise, require_task, unlabelled
from runner.tasks.sample_scores import Scores, of_tags
from runner.tasks.tallies import Tallies

if TYPE_CHECKING:
    from runner.assembly.data.facts import Facts


class Multilabel:
    metric_modes: ClassVar = {"val/macro_f1": "max", "val/micro_f1": "max", "val/loss": "min"}

    def __init__(self, threshold: Share = 0.5) -> None:
        self.threshold = threshold
        self.classes: list[str] | None = None

    def check_data(self, facts: "Facts") -> None:
        require_task(facts, "multilabel")
        self.classes = facts.get("classes")
        if facts.has_samples:
            target = torch.as_tensor(pair(facts.train[0])[1])
            _check(target[None])
            facts.remember("num_classes", lambda: len(target))

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        logits, targets = _aligned(model, batch)
        return Output({"loss": F.binary_cross_entropy_with_logits(logits.float(), targets.float())})

    def evaluator(self) -> Tallies:
        return Tallies(self._score, f1_scores)

    def for_metrics(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return logits.float().sigmoid(), (targets > 0.5).long()

    def score_samples(self, output: Output) -> Scores:
        return of_tags(output.predictions, output.targets, self.threshold)

    def predict(self, model: nn.Module, inputs: Tensor) -> list[list[dict[str, Any]]]:
        return self._predicted_rows(self._predicted_values(model, inputs))

    def _predicted_values(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return forward(model, unlabelled(inputs, model)).float().sigmoid()

    def _predicted_rows(self, values: Tensor) -> list[list[dict[str, Any]]]:
        return [
            [
                {"class": self.classes[label] if self.classes else label, "probability": probability}
                for label, probability in enumerate(row)
                if probability > self.threshold
            ]
            for row in values.tolist()
        ]

    def _score(self, model: nn.Module, batch: Any) -> tuple[Output, Tensor]:
        logits, targets = _aligned(model, batch)
        _check(targets)
        found, true = logits.float().sigmoid() > self.threshold, targets > 0.5
        loss = F.binary_cross_entropy_with_logits(precise(logits), precise(targets))
        counts = torch.stack([found & true, found, true]).sum(1)
        return Output({"loss": loss}, predictions=logits, targets=targets), counts


def f1_scores(hits: np.ndarray, found: np.ndarray, true: np.ndarray) -> Mapping[str, float]:
    both = found + true
    if not both.any():
        return {"macro_f1": math.nan, "micro_f1": math.nan}
    return {"macro_f1": (2 * hits[both > 0] / both[both > 0]).mean(), "micro_f1": 2 * hits.sum() / both.sum()}


def _check(targets: Tensor) -> None:
    if targets.ndim != 2 or not ((targets >= 0) & (targets <= 1)).all():
        raise ConfigError(
            "task: multilabel needs a target with a 0 or 1 for each class. "
            "Use task=classification for class numbers, and task=regression for other values."
        )


def _aligned(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    inputs, targets = pair(batch)
    logits = forward(model, inputs)
    if not isinstance(targets, Tensor):
        raise ConfigError("task: multilabel needs each target as a tensor or an array, not a list.")
    if logits.shape != targets.shape:
        raise ConfigError(f"model: it gives {tuple(logits.shape)} for targets of {tuple(targets.shape)}. Match them.")
    return logits, targets
