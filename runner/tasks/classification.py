"""Classification: an item is (input, label), and the model returns logits."""

import logging
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from runner.config.checks import Fraction, NonNegative
from runner.errors import ConfigError
from runner.protocols import Output
from runner.tasks.conventions import IGNORED, forward, pair, precise, require_task, unlabelled
from runner.tasks.labels import ClassWeights, CrossEntropy, check_labels, cross_entropy, labelled, training_targets
from runner.tasks.means import Means
from runner.tasks.mixing import check_mixable, mixed, mixed_labels
from runner.tasks.sample_scores import Scores, of_classes

if TYPE_CHECKING:
    from runner.assembly.data.facts import Facts

log = logging.getLogger(__name__)


class Classification:
    target_kind = "class"
    metric_modes: ClassVar = {"val/accuracy": "max", "val/loss": "min"}
    for_metrics = staticmethod(labelled)
    # Defaults for a subclass that does not call this constructor.
    _criterion: CrossEntropy | None = None
    _mixing: tuple[float, float] | None = None
    _check_targets, _is_checked, _has_warned = True, False, False

    def __init__(
        self,
        label_smoothing: Fraction = 0.0,
        class_weights: ClassWeights = None,
        mixup: NonNegative = 0.0,
        cutmix: NonNegative = 0.0,
        ignore_label: int | None = None,
        check_targets: bool = True,
    ) -> None:
        self.label_smoothing, self._check_targets = label_smoothing, check_targets
        self.classes: list[str] | None = None
        if mixup or cutmix:
            if ignore_label is not None:
                raise ConfigError("task.ignore_label: a sample without a label cannot be mixed. Set it to null.")
            self._mixing = mixup, cutmix
        if class_weights is not None or ignore_label is not None or self._mixing:
            self._criterion = CrossEntropy(label_smoothing, class_weights, ignore_label)

    def check_data(self, facts: "Facts") -> None:
        require_task(facts, "classification")
        self.classes = facts.get("classes")
        if self._criterion and (self._criterion.is_balanced or self._criterion.ignore_label is not None):
            self._criterion.learn_from(facts, training_targets(facts))

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        inputs, labels = self.__pair(batch)
        share = None
        if self._mixing and model.training:
            check_mixable(inputs, labels, self._mixing[1])
            inputs, share = mixed(inputs, *self._mixing)
        logits = forward(model, inputs)
        if not torch.compiler.is_compiling() and not self._is_checked:
            self.__check(inputs, logits, labels)
        if self._criterion:
            return self._criterion(logits, labels if share is None else mixed_labels(labels, share, logits.shape[1]))
        loss = cross_entropy(logits, labels, smoothing=self.label_smoothing)
        return Output(
            {"loss": loss}, {"accuracy": _hits(logits, labels).mean(dtype=torch.float32)}, None, logits, labels
        )

    def evaluator(self) -> Means:
        return Means(self.__score)

    def score_samples(self, output: Output) -> Scores:
        return of_classes(output.predictions, output.targets)

    def predict(self, model: nn.Module, inputs: Tensor) -> list[dict[str, Any]]:
        return self._predicted_rows(self._predicted_values(model, inputs))

    def _predicted_values(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return forward(model, unlabelled(inputs, model)).float().softmax(1)

    def _predicted_rows(self, values: Tensor) -> list[dict[str, Any]]:
        probabilities, labels = values.max(1)
        return [
            {"class": self.classes[label] if self.classes else label, "probability": probability}
            for label, probability in zip(labels.tolist(), probabilities.tolist(), strict=True)
        ]

    # Private to this class, so that they clash with nothing in users' subclasses.

    def __score(self, model: nn.Module, batch: Any) -> Output:
        inputs, labels = self.__pair(batch)
        logits = forward(model, inputs)
        if labels.is_cpu or labels.is_floating_point() or not self._is_checked:  # Checking would wait for the GPU.
            self.__check(inputs, logits, labels)
        scores, hits = precise(logits), _hits(logits, labels)
        if labels.is_floating_point():
            loss, count = cross_entropy(scores, precise(labels)), None
            accuracy = hits.mean(dtype=scores.dtype)
        else:
            loss, count = cross_entropy(scores, labels), (labels != IGNORED).sum()
            accuracy = hits.sum(dtype=scores.dtype) / count
        return Output({"loss": loss}, {"accuracy": accuracy}, count, logits, labels)

    def __pair(self, batch: Any) -> tuple[Any, Tensor]:
        inputs, labels = pair(batch)
        if not isinstance(labels, Tensor):
            raise ConfigError(f"task: a label must be a class number, and the batch has a {type(labels).__name__}.")
        if labels.dtype != torch.long and not labels.is_floating_point():
            labels = labels.long()
        return inputs, self._criterion.marked(labels) if self._criterion else labels

    def __check(self, inputs: Any, logits: Tensor, labels: Tensor) -> None:
        if self._check_targets:
            check_labels(logits, labels)
        if self._mixing:
            check_mixable(inputs, labels, self._mixing[1])
        if self._criterion:
            self._criterion.check(logits)
        elif not self._has_warned and (labels == IGNORED).any():
            self._has_warned = True
            log.warning(f"Set task.ignore_label={IGNORED}, or training's accuracy counts each such label as a miss.")
        self._is_checked = True


def _hits(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.argmax(1) == (labels.argmax(1) if labels.ndim == logits.ndim else labels)
