"""Semantic segmentation: an item is (image, a class for each pixel), and the model returns logits for each pixel."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.config.checks import Fraction
from runner.errors import ConfigError
from runner.protocols import Output
from runner.system.progress import counted
from runner.tasks.conventions import IGNORED, forward, pair, precise, require_task, unlabelled
from runner.tasks.labels import ClassWeights, CrossEntropy, check_labels, labelled
from runner.tasks.sample_scores import Scores, of_positions
from runner.tasks.tallies import Tallies

if TYPE_CHECKING:
    from runner.assembly.data.facts import Facts


class Segmentation:
    metric_modes: ClassVar = {"val/miou": "max", "val/accuracy": "max", "val/loss": "min"}
    for_metrics = staticmethod(labelled)

    def __init__(
        self, ignore_label: int | None = 255, class_weights: ClassWeights = None, label_smoothing: Fraction = 0.0
    ) -> None:
        self.criterion = CrossEntropy(label_smoothing, class_weights, ignore_label)
        self.classes: list[str] | None = None

    def check_data(self, facts: "Facts") -> None:
        require_task(facts, "segmentation")
        self.classes, train = facts.get("classes"), facts.train
        if train is not None:
            _masks(torch.as_tensor(pair(train[0])[1])[None])
        indices = counted(0 if train is None else len(train), "Reading the masks of data.train")
        self.criterion.learn_from(facts, (torch.as_tensor(pair(train[index])[1]) for index in indices))

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        return self.criterion(*self._aligned(model, batch))

    def evaluator(self) -> Tallies:
        return Tallies(self._score, overlap_scores)

    def score_samples(self, output: Output) -> Scores:
        return of_positions(output.predictions, output.targets)

    def predict(self, model: nn.Module, inputs: Tensor) -> list[list[dict[str, Any]]]:
        """The share of each image that each class covers."""
        return self._predicted_rows(forward(model, unlabelled(inputs, model)))

    def _predicted_values(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return forward(model, unlabelled(inputs, model)).float().softmax(1)

    def _predicted_rows(self, scores: Tensor) -> list[list[dict[str, Any]]]:
        return [
            [
                {"class": self.classes[label] if self.classes else label, "share": pixels / mask.numel()}
                for label, pixels in enumerate(mask.flatten().bincount().tolist())
                if pixels
            ]
            for mask in scores.argmax(1)
        ]

    def _aligned(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        images, masks = pair(batch)
        logits, masks = forward(model, images), self.criterion.marked(_masks(masks))
        if logits.ndim != 4:
            raise ConfigError(
                f"model: segmentation needs logits of (N, classes, H, W), not {tuple(logits.shape)}. Try model=unet."
            )
        self.criterion.check(logits)
        if logits.shape[2:] != masks.shape[1:]:
            logits = F.interpolate(logits, masks.shape[1:], mode="bilinear")
        return logits, masks

    def _score(self, model: nn.Module, batch: Any) -> tuple[Output, Tensor]:
        logits, masks = self._aligned(model, batch)
        check_labels(logits, masks)
        kept = masks != IGNORED
        found, true = logits.argmax(1)[kept], masks[kept]
        counts = [labels.bincount(minlength=logits.shape[1]) for labels in (true[found == true], found, true)]
        loss = precise(F.cross_entropy(logits.float(), masks, reduction="none")).sum() / max(len(true), 1)
        return Output({"loss": loss}, {}, len(true), logits, masks), torch.stack(counts)


def _masks(masks: Tensor) -> Tensor:
    masks = masks.squeeze(1) if masks.ndim == 4 else masks
    if masks.ndim != 3 or masks.is_floating_point():
        raise ConfigError(
            f"task: segmentation needs masks of integers, of shape (H, W), and got {masks.dtype} of "
            f"{tuple(masks.shape[1:])}. data=masks reads them from files."
        )
    return masks.long()


def overlap_scores(hits: np.ndarray, found: np.ndarray, true: np.ndarray) -> Mapping[str, float]:
    union = found + true - hits
    if not union.any():
        return {"miou": math.nan, "accuracy": math.nan}
    return {"miou": (hits[union > 0] / union[union > 0]).mean(), "accuracy": hits.sum() / true.sum()}
