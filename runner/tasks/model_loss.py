"""For a model that takes a batch's fields, labels included, and returns its own mean loss, as transformers' do."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.errors import ConfigError
from runner.protocols import Output
from runner.tasks.conventions import BOOKKEEPING, IGNORED, described, require_task, target_name
from runner.tasks.labels import labelled
from runner.tasks.means import Means
from runner.tasks.sample_scores import Scores, of_classes, of_tokens


class ModelLoss:
    metric_modes: ClassVar = {"val/loss": "min"}

    def __init__(self, count: Literal["auto", "samples", "labels", "next_labels"] = "auto") -> None:
        self.asked = self.count = count
        self.ignored = IGNORED

    def check_data(self, facts: Mapping[str, object]) -> None:
        require_task(facts, "model_loss")

    def prepare(self, model: nn.Module, facts: Mapping[str, object]) -> None:
        config = getattr(model, "config", None)
        self.ignored = getattr(config, "semantic_loss_ignore_index", IGNORED)
        if self.asked == "auto":
            generates = getattr(model, "generation_config", None) is not None
            is_causal = generates and not getattr(config, "is_encoder_decoder", False)
            is_ctc = type(model).__name__.endswith("ForCTC")  # Its labels are one text for each sample.
            self.count = "samples" if is_ctc else "next_labels" if is_causal else "labels"

    def __call__(self, model: nn.Module, batch: object) -> Output:
        labels = None
        if isinstance(batch, Mapping):
            result = model(**{name: value for name, value in batch.items() if name not in BOOKKEEPING})
            labels = batch.get(target_name(batch))
        else:
            result = model(*batch) if isinstance(batch, tuple | list) else model(batch)
        if isinstance(result, Output):
            return result
        loss, logits = _loss_and_logits(result)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ConfigError(
                f"task=model_loss: {type(model).__name__} got {described(batch)}, and returned no loss. It must return "
                'one number, alone or as "loss". A model of transformers needs a field "labels", and a model.kind '
                "with a head, such as MaskedLM."
            )
        count = None
        if isinstance(labels, Tensor) and not labels.is_floating_point() and self.count != "samples":
            labels = _following(labels) if self.count == "next_labels" else labels
            count = (labels != self.ignored).sum()
        elif self.asked in ("labels", "next_labels"):
            raise ConfigError(f'task.count={self.asked} needs whole numbers as "labels", and got {described(batch)}.')
        return Output({"loss": loss.reshape(())}, count=count, predictions=logits, targets=labels)

    def for_metrics(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if _has_classes(logits, labels):
            logits, labels = labelled(logits.flatten(0, -2), labels.flatten())
            return logits.float().softmax(1), labels
        is_column = isinstance(logits, Tensor) and isinstance(labels, Tensor) and logits.shape == (*labels.shape, 1)
        return logits[..., 0] if is_column else logits, labels

    def score_samples(self, output: Output) -> Scores:
        """The cross-entropy, which `eval` uses only if it adds up to the model's loss."""
        logits, labels = output.predictions, output.targets
        if not _has_classes(logits, labels):
            return {}
        if labels.ndim == 1:
            return of_classes(logits, labels.long())
        return of_tokens(logits.flatten(1, -2), labels.flatten(1))

    def evaluator(self) -> Means:
        return _CheckedMeans(self)


class _CheckedMeans(Means):
    """Tries on the first batch whether a model shifts its labels unknown to the task, as one in a wrapper may."""

    task: ModelLoss

    def update(self, model: nn.Module, batch: object, samples: int) -> Output:
        output = super().update(model, batch, samples)
        logits, labels = output.predictions, output.targets
        is_guessed = self.task.asked == "auto" and self.task.count == "labels" and len(self.batches) == 1
        if is_guessed and _has_classes(logits, labels) and labels.ndim == 2 and "loss" in output.losses:
            rows, loss = logits.flatten(0, 1).float(), output.losses["loss"].float()
            plain, shifted = (F.cross_entropy(rows, each.flatten().long()) for each in (labels, _following(labels)))
            if torch.isclose(loss, shifted, rtol=1e-5) and not torch.isclose(loss, plain, rtol=1e-3):
                raise ConfigError(
                    "task.count: the model scores each position against the next label, so the first label of a row "
                    "does not count. Set task.count=next_labels."
                )
        return output


def _loss_and_logits(result: object) -> tuple[object, object]:
    if isinstance(result, Mapping):
        return result.get("loss"), result.get("logits")
    if isinstance(result, tuple | list) and not hasattr(result, "loss"):
        loss, logits = [*list(result), None, None][:2]
        return loss, logits
    return getattr(result, "loss", result), getattr(result, "logits", None)


def _following(labels: Tensor) -> Tensor:
    return F.pad(labels[..., 1:], (0, 1), value=IGNORED)


def _has_classes(logits: object, labels: object) -> bool:
    """Whether each label is a class number with a row of logits."""
    if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)) or labels.is_floating_point():
        return False
    return labels.ndim > 0 and logits.shape[:-1] == labels.shape and logits.shape[-1] > 1
