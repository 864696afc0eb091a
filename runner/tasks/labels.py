"""Class labels: checking them, counting them, weighting them, and leaving some out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from runner.config.checks import NonNegative
from runner.errors import ConfigError
from runner.protocols import Output
from runner.tasks.conventions import IGNORED, pair

if TYPE_CHECKING:
    from runner.assembly.data.facts import Facts

ClassWeights = Sequence[NonNegative] | Literal["balanced"] | None
_SMALLEST_MARKER = 99


def training_targets(facts: "Facts") -> Iterator[Tensor]:
    """`facts.target_batches()`, also of items that are dicts."""
    yield from facts.target_batches((lambda item: pair(item)[1]) if isinstance(facts.train[0], Mapping) else None)


def tally(targets: Iterable[Tensor], ignored: int | None) -> Counter[int]:
    """How often each class occurs."""
    counts: Counter[int] = Counter()
    for target in targets:
        if target.is_floating_point():
            raise ConfigError("data.train: counting its classes needs targets that are whole class numbers.")
        labels, times = target.long().unique(return_counts=True)
        counts.update(dict(zip(labels.tolist(), times.tolist(), strict=True)))
    return Counter({label: count for label, count in counts.items() if label not in (ignored, IGNORED)})


def count_classes(labels: Iterable[int]) -> int:
    """One more than the greatest label, unless that stands so far apart that it must mark what has no class."""
    found = sorted(set(labels) - {IGNORED})
    if not found:
        raise ConfigError("data.train has only ignored labels. Check its targets and task.ignore_label.")
    apart = len(found) > 1 and found[-1] >= max(_SMALLEST_MARKER, 2 * found[-2])
    if apart or found[0] < 0:
        raise ConfigError(
            f"data.train has the label {found[-1] if apart else found[0]}, which is no class number counted from 0. "
            "If it marks what has no label, set task.ignore_label to it (masks are for task=segmentation).\n"
            "Otherwise renumber the classes, or give the model its number of outputs in place of auto."
        )
    return found[-1] + 1


def check_labels(logits: Tensor, labels: Tensor) -> None:
    """Refuse targets that cross entropy would fail on, or would take although they mean something else."""
    if labels.is_floating_point() or labels.ndim == logits.ndim:
        soft = labels.is_floating_point() and labels.ndim == logits.ndim
        if soft and (labels >= 0).all() and ((labels.sum(1) - 1).abs() < 0.01).all():
            if labels.shape == logits.shape:
                return
        elif labels.ndim == 2 and labels.shape[1] > 1 and ((labels == 0) | (labels == 1)).all():
            raise ConfigError(
                "task: the targets are rows of 0 and 1, and not one class for each sample. "
                "Use task=multilabel, or give class numbers."
            )
        elif labels.is_floating_point():
            raise ConfigError(
                "task: the targets are floats, and not probabilities that add up to 1 over the classes. "
                "Use task=regression, or give class numbers as integers."
            )
    elif labels.shape == logits.shape[:1] + logits.shape[2:]:
        wrong = labels[(labels != IGNORED) & ((labels < 0) | (labels >= logits.shape[1]))]
        if not len(wrong):
            return
        raise ConfigError(
            f"task: the data has the label {int(wrong[0])}, and the model has classes 0 to {logits.shape[1] - 1}. "
            "If it marks what has no label, set task.ignore_label to it."
        )
    raise ConfigError(
        f"task: the model gives {tuple(logits.shape)} for targets of {tuple(labels.shape)}. "
        "Logits of (N, classes) need labels of (N,); masks need task=segmentation and a model such as model=unet."
    )


def labelled(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For `metrics`: a row of probabilities and a class for each sample, pixel or token that has a label.

    Given logits, torchmetrics would guess for each batch whether they are probabilities already.
    """
    labels = labels.argmax(1) if labels.ndim == scores.ndim else labels
    kept = labels != IGNORED
    return scores.movedim(1, -1)[kept].float().softmax(1), labels[kept]


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    smoothing: float = 0.0,
    reduction: Literal["mean", "sum"] = "mean",
) -> Tensor:
    """torch's own, except that it also runs in deterministic mode on a device with a label for each pixel or token."""
    by_position = logits.ndim > 2 and not labels.is_floating_point()
    if not by_position or logits.is_cpu or not torch.are_deterministic_algorithms_enabled():
        return F.cross_entropy(logits, labels, weights, reduction=reduction, label_smoothing=smoothing)
    # CUDA's kernel for these shapes adds up in any order, so it is refused unless it has nothing to add.
    losses = F.cross_entropy(logits, labels, weights, reduction="none", label_smoothing=smoothing)
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return total if reduction == "sum" else total / _shares(labels, weights).sum()


def _shares(labels: Tensor, weights: Tensor | None) -> Tensor:
    """How much each label counts in a mean."""
    return labels != IGNORED if weights is None else (labels != IGNORED) * weights[labels.clamp(min=0)]


class CrossEntropy:
    """Cross entropy with class weights or an ignored label. Its `Output.count` says what the mean is taken over."""

    def __init__(self, smoothing: float, class_weights: ClassWeights, ignore_label: int | None) -> None:
        self.smoothing, self.ignore_label, self.is_balanced = smoothing, ignore_label, class_weights == "balanced"
        self.weights = None if class_weights is None or self.is_balanced else torch.tensor(class_weights).float()
        if self.weights is not None and not self.weights.any():
            raise ConfigError("task.class_weights: no weight is above 0, so nothing would be learnt. Raise one.")

    def learn_from(self, facts: "Facts", targets: Iterable[Tensor]) -> None:
        """`targets` are read only for what the run does not know yet."""
        classes = facts.known.get("classes") or facts.members.classes
        size = facts.known.get("num_classes") or len(classes or ())
        lacks_weights = self.is_balanced and "class_weights" not in facts.known
        if facts.train is not None and (lacks_weights or not size):
            counts = tally(targets, self.ignore_label)
            size = facts.remember("num_classes", lambda: size or count_classes(counts))
            if lacks_weights:
                share = counts.total() / max(len(counts), 1)
                facts.remember("class_weights", lambda: [share / counts[c] if counts[c] else 0.0 for c in range(size)])
        if self.is_balanced and "class_weights" in facts.known:
            self.weights = torch.tensor(facts["class_weights"])

    def marked(self, labels: Tensor) -> Tensor:
        if self.ignore_label is None or labels.is_floating_point():
            return labels
        return labels.masked_fill(labels == self.ignore_label, IGNORED)

    def check(self, logits: Tensor) -> None:
        if self.weights is not None and len(self.weights) != logits.shape[1]:
            raise ConfigError(
                f"task.class_weights has {len(self.weights)} weights, and the model {logits.shape[1]} classes. "
                "Give one for each class."
            )

    def __call__(self, logits: Tensor, labels: Tensor) -> Output:
        if self.weights is not None and self.weights.device != logits.device:
            self.weights = self.weights.to(logits.device)
        scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
        weights = None if self.weights is None else self.weights.to(scores.dtype)
        if labels.is_floating_point():
            loss = F.cross_entropy(scores, labels.to(scores.dtype), weights, label_smoothing=self.smoothing)
            hits = logits.argmax(1) == labels.argmax(1)
            return Output({"loss": loss}, {"accuracy": hits.mean(dtype=torch.float32)}, None, logits, labels)
        total = cross_entropy(scores, labels, weights, self.smoothing, "sum")
        shares = _shares(labels, weights)
        count = shares.sum()
        divisor = count + (count == 0)
        accuracy = ((logits.argmax(1) == labels) * shares).sum() / divisor
        name = "accuracy" if weights is None else "weighted_accuracy"
        return Output({"loss": total / divisor}, {name: accuracy}, count, logits, labels)
