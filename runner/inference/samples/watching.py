"""Taking each sample's scores from the batches of a validation, and handing them on in chunks."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.engine.precision import rounding_of
from runner.errors import ConfigError
from runner.protocols import Output
from runner.tasks.bound_task import BoundTask
from runner.tasks.means import measure
from runner.tasks.sample_scores import Scores

Chunk = dict[str, np.ndarray]  # scores of neighbouring samples, with each one's `POSITION` in the scored set
POSITION = "_position"
_MOST_ROWS, _MOST_VALUES = 2**14, 2**20  # of a chunk


class Chunks:
    """Scores stay on the device until there are enough to be worth the work."""

    def __init__(self, take: Callable[[Chunk], None]) -> None:
        self.take, self.done = take, 0
        self._waiting: list[Scores] = []
        self._rows = self._values = 0

    def add(self, scores: Scores, samples: int) -> None:
        self._waiting.append(scores)
        self._rows += samples
        self._values += sum(column.numel() for column in scores.values() if isinstance(column, Tensor))
        self.done += samples
        if self._rows >= _MOST_ROWS or self._values >= _MOST_VALUES:
            self.flush()

    def flush(self) -> None:
        if waiting := self._waiting:
            chunk = {name: _joined([scores[name] for scores in waiting]) for name in waiting[0]}
            self.take(chunk | {POSITION: np.arange(self.done - self._rows, self.done)})
        self._waiting, self._rows, self._values = [], 0, 0


class Watcher:
    """For a `Validator`. With `needs_loss` it collects nothing from a task that has no loss for each sample."""

    def __init__(self, task: BoundTask, chunks: Chunks, precision: str, needs_loss: bool) -> None:
        self.task, self.chunks, self.precision, self.needs_loss = task, chunks, precision, needs_loss
        self.is_offered: bool | None = None  # whether the task's `score_samples` applies; the first batch decides
        self._has_classes, self._position = False, 0

    def begin(self) -> None:
        self._position = 0

    def note(self, output: object, samples: int) -> None:
        # A validation that runs out of memory begins again, with smaller passes.
        known, self._position = self.chunks.done - self._position, self._position + samples
        if self.is_offered is None:
            self.is_offered = self._adds_up(output, samples)
            self._has_classes = bool(class_scores(output, samples))
        if known < samples and (self.is_offered or not self.needs_loss):
            scores = self._scores(output, samples)
            self.chunks.add(
                {name: column[known:] for name, column in scores.items()} if known else scores, samples - known
            )

    def _scores(self, output: object, samples: int) -> Scores:
        offered = self.task.members.score_samples
        if not (self.is_offered and offered and isinstance(output, Output)):
            return class_scores(output, samples) if self._has_classes else {}
        scores = offered(output)
        for name, column in scores.items() if isinstance(scores, Mapping) else [("its result", None)]:
            shape = getattr(column, "shape", (len(column),) if isinstance(column, Sequence) else ())
            is_table = name.startswith("_") or name in ("probabilities", "label", "prediction")
            if shape[:1] != (samples,) or (len(shape) > 1 and not is_table):
                raise ConfigError(
                    f"task.score_samples must give a dict of columns, each with one value for each of the batch's "
                    f"{samples} samples, and {name} has the shape {tuple(shape)}."
                )
        return dict(scores)

    def _adds_up(self, output: object, samples: int) -> bool:
        """A subclass of a built-in task may compute another loss than the `score_samples` that it inherits."""
        offered = self.task.members.score_samples
        if not (callable(offered) and isinstance(output, Output)):
            return False
        self.is_offered = True
        if not getattr(offered, "__module__", "").startswith("runner."):
            return True
        try:
            scores = self._scores(output, samples)
        except (ConfigError, AttributeError, TypeError, ValueError, RuntimeError, IndexError):
            if type(self.task.source).__module__.startswith("runner."):
                raise
            return False
        if not output.losses:
            return True
        if "loss" not in scores:
            return False
        losses, counts = _joined([scores["loss"]]), _joined([scores.get("count", torch.ones(samples))])
        mean, whole = float(losses @ counts / max(counts.sum(), 1)), float(measure(output)[0])
        return not math.isfinite(whole) or math.isclose(mean, whole, rel_tol=rounding_of(self.precision), abs_tol=1e-6)


def class_scores(output: object, samples: int) -> Scores:
    """Of any task whose `Output` has a row of logits or probabilities and a class number for each sample."""
    found, true = getattr(output, "predictions", None), getattr(output, "targets", None)
    if not (isinstance(found, Tensor) and found.is_floating_point() and found.ndim == 2 and found.shape[1] > 1):
        return {}
    if not isinstance(true, Tensor) or true.is_floating_point() or not true.shape == (len(found),) == (samples,):
        return {}
    found = found.detach().float()
    are_probabilities = (found >= 0).all(1, keepdim=True) & ((found.sum(1, keepdim=True) - 1).abs() < 1e-4)
    return {"label": true.long(), "probabilities": found.where(are_probabilities, found.softmax(1))}


def _joined(parts: list[Any]) -> np.ndarray:
    if isinstance(parts[0], Tensor):
        whole = torch.cat(parts).detach().cpu()
        return (whole.float() if whole.dtype == torch.bfloat16 else whole).numpy()
    entries = [entry for part in parts for entry in part]
    is_numeric = all(isinstance(entry, int | float | np.number) for entry in entries)
    return np.array(entries) if is_numeric else np.fromiter(entries, object, len(entries))
