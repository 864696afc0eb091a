"""`first_loss` and `loss_broadcast`, from the operations of the first step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runner.audit.check.calls import Layers
from runner.audit.check.operations import Operation, calling_line
from runner.audit.check.verdict import Verdict

_OVER_CLASSES = ("cross_entropy", "nll_loss")
_BINARY = {"binary_cross_entropy": F.binary_cross_entropy}
_BINARY |= {"binary_cross_entropy_with_logits": F.binary_cross_entropy_with_logits}
_ELEMENTWISE_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div")
_ARITHMETIC = ("sub", "rsub", "subtract", "add", "radd", "mul", "rmul", "multiply", "div", "truediv")
_RESHAPING = ("View", "Squeeze", "Reshape", "Select", "Slice", "ToCopy")  # how such nodes of autograd are named
_MOST_ROWS = 4096  # of logits, which a large vocabulary makes costly to copy


@dataclass
class CrossEntropy:
    line: str
    classes: int
    mean: float  # without weights or smoothing
    total: float | None  # the result, if it is a sum over several values
    mistake: str | None

    @property
    def chance(self) -> float:
        return math.log(self.classes)

    def __str__(self) -> str:
        return f"{self.mean:.3g}, and guessing among {self.classes:,} classes gives {self.chance:.3g}"


class FirstLoss:
    def __init__(self, model: nn.Module, is_trained: bool) -> None:
        """`is_trained`: the run is known to start from trained weights, which may be sure of anything."""
        self.is_trained = is_trained
        # Logits of another width are similarities, as with in-batch negatives. Their size is the temperature's.
        self.widths = {size for parameter in model.parameters() for size in parameter.shape[:2]}
        self.entropies: list[CrossEntropy] = []
        self.targets: list[Tensor] = []  # class numbers, with -1 for those that are ignored
        self.values: list[tuple[str, float]] = []  # that the task has reported

    def watch(self, operation: Operation) -> None:
        if operation.name not in (*_OVER_CLASSES, *_BINARY) or not operation.result.requires_grad:
            return
        scores, targets = operation.argument(0, "input").detach(), operation.argument(1, "target").detach()
        is_sum = operation.keywords.get("reduction") == "sum" and targets.numel() > 1
        found: tuple[int, float, str | None] | None
        with torch.autocast(scores.device.type, enabled=False):
            if operation.name in _BINARY:
                found = 2, float(_BINARY[operation.name](scores.float(), targets.float())), _twice(operation)
            else:
                found = self._over_classes(operation, scores, targets)
        if found and targets.numel():
            classes, mean, mistake = found
            total = float(operation.result.detach()) if is_sum else None
            self.entropies.append(CrossEntropy(calling_line(), classes, mean, total, mistake))

    def _over_classes(
        self, operation: Operation, scores: Tensor, targets: Tensor
    ) -> tuple[int, float, str | None] | None:
        if scores.ndim < 2 or (classes := scores.shape[1]) < 2:
            return None
        rows = scores.movedim(1, -1).reshape(-1, classes)
        if targets.is_floating_point():
            labels = targets.movedim(1, -1).reshape(-1, classes).argmax(1)
        else:
            labels = targets.flatten().long()
            labels = labels.where(labels != operation.keywords.get("ignore_index", -100), -1)
            self.targets.append(labels)
        is_matching = len(labels) == classes > 4 and len(labels.unique()) == classes  # each row with its own column
        kept = (labels >= 0).nonzero().flatten()
        if classes not in self.widths or is_matching or not len(kept):
            return None
        kept = kept[:: math.ceil(len(kept) / _MOST_ROWS)]
        rows, labels, mistake = rows[kept].float(), labels[kept], None
        if operation.name == "nll_loss":
            if (rows.logsumexp(1).abs() > 0.1).any():
                mistake = "nll_loss needs log-probabilities, and gets other values. Use cross_entropy on the logits."
            return classes, float(F.nll_loss(rows, labels)), mistake
        if (rows >= 0).all() and ((rows.sum(1) - 1).abs() < 1e-2).all() and len(rows) > 1:
            mistake = (
                "cross_entropy needs logits, and gets probabilities, so the loss can hardly fall. "
                "Remove the softmax before it."
            )
        return classes, float(F.cross_entropy(rows, labels)), mistake

    def note_values(self, values: Mapping[str, Tensor | float]) -> None:
        self.values += [(name, float(value)) for name, value in values.items()]

    def verdict(self) -> Verdict:
        if not all(math.isfinite(value) for name, value in self.values if name == "loss"):
            return Verdict(False, "The first loss is not finite. debug=anomaly names the layer or the sample.")
        for each in self.entropies:
            start = f"The first loss at {each.line} is"
            if each.mistake:
                return Verdict(False, f"{start} {each}. {each.mistake}")
            if each.mean > 1.5 * each.chance + 1 and not self.is_trained:
                return Verdict(
                    False,
                    f"{start} {each}. The model starts out sure of wrong answers. Normalise its inputs, or give its "
                    "last layer smaller first weights.",
                )
            if any(value == each.total for _, value in self.values):
                return Verdict(
                    False,
                    f"{start} {each.total:.3g}, and guessing gives {each.chance:.3g}. It is a sum, and a task must "
                    'return means. Remove reduction="sum", or divide by the count.',
                )
        if not self.entropies:
            return Verdict(None, "The task has no cross-entropy over fixed classes, so chance has no known loss.")
        first = self.entropies[0]
        if self.is_trained:
            return Verdict(None, f"The run starts from trained weights, so any first loss may be right. It is {first}.")
        low = " So low a loss is right only for a model that has been trained." * (first.mean < first.chance / 2)
        return Verdict(True, f"The first loss is {first}.{low}")


def _twice(operation: Operation) -> str | None:
    node = operation.argument(0, "input").grad_fn
    while node and node.name().startswith(_RESHAPING):
        node = node.next_functions[0][0]
    if operation.name.endswith("logits") and node and node.name().startswith("Sigmoid"):
        return f"{operation.name} applies a sigmoid itself, and gets the output of another. Remove the one before it."
    return None


class Broadcasts:
    def __init__(self, layers: Layers) -> None:
        self.layers = layers
        self.found: str | None = None

    def watch(self, operation: Operation) -> None:
        is_loss = operation.name in _ELEMENTWISE_LOSSES
        if self.found or not (is_loss or operation.name in _ARITHMETIC):
            return
        pair = operation.argument(0, "input"), operation.argument(1, "target" if is_loss else "other")
        if not all(isinstance(each, Tensor) and not each.is_nested for each in pair):
            return
        short, long = sorted((tuple(each.shape) for each in pair), key=len)
        if not (short and short[0] > 1 and long == (short[0], 1, *short[1:])):
            return
        # Predictions against each other are pairs on purpose, and so are the outer products inside layers.
        is_in_task = not self.layers.open or (self.layers.open == [""] and "sub" in operation.name)
        if is_loss or (is_in_task and sum(each.requires_grad for each in pair) == 1):
            self.found = (
                f"At {calling_line()}, {operation.name} gets the shapes {long} and {short}, which broadcast to "
                f"{(short[0], *short)}: each sample is paired with every other. Use squeeze(1) on the one of shape "
                f"{long}. If you want all pairs, give the other one a first axis with [None]."
            )

    def verdict(self, samples: int) -> Verdict:
        if self.found:
            return Verdict(False, self.found)
        if samples < 2:
            return Verdict(None, "A pass has only one sample, which hides it. Raise loader.batch_size.")
        return Verdict(True, "No loss pairs a shape (N, 1) with a shape (N,).")
