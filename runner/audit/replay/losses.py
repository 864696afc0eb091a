"""Losses from forward passes beside training: of a whole batch, and of each of its samples alone."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from runner.audit.states import flat
from runner.engine.passes import with_few_samples
from runner.engine.precision import autocast, rounding_of
from runner.engine.step import Step
from runner.errors import brief
from runner.introspection.layer_summary import untouched
from runner.protocols import Batch
from runner.system.internals import is_batch_norm
from runner.system.seeding import mix, reseed
from runner.tasks.means import COUPLED, DRAWS, adds_up
from runner.tensors.sharded import is_sharded

Term = tuple[float, float]  # a mean loss, and what it is the mean over
_DROPOUT = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


@dataclass
class Singles:
    losses: list[float] | None  # of this rank's samples, in the order of its passes
    why_none: str = ""
    largest: list[float | None] = field(default_factory=list)  # the largest absolute float in each


class Losses:
    """Every rank makes the same calls."""

    def __init__(self, step: Step) -> None:
        self.step, self.group, self.model = step, step.group, step.task_module.model
        self.has_gradients = not any(map(is_sharded, step.parameters))  # A task may need those of its inputs.

    def of_batch(self, batch: Batch, number: int) -> float:
        """As in training, with the random draws of the step `number`."""
        modes = [(layer, layer.training) for layer in self.model.modules()]
        with self._beside():
            for layer, is_training in modes:
                layer.training = is_training
            return self._mean(self._terms(batch.parts, mix(self.step.key, number)))

    def of_samples(self, batch: Batch, read_alone: Callable[[], list[Any]] | None) -> Singles:
        """`read_alone` reads each of this rank's samples again as a batch of one, for batches that cannot be cut."""
        try:
            singles = [sample_of(part, index, size) for part, size in batch.parts for index in range(size)]
        except TypeError:
            singles = None
        if any(self.group.gather(singles is None)):
            if read_alone is None:
                return Singles(None, "its batches cannot be cut into samples")
            singles = read_alone()
        assert singles is not None
        # A sharded model needs as many passes on each rank.
        fillers = (
            [(batch.parts[0][0], 0)] * (max(self.group.gather(len(singles))) - len(singles)) if batch.parts else []
        )
        reasons, largest = [], list(map(_largest, singles))
        for is_training in (False, True):
            try:
                terms, agree = self._singles(batch, [*((each, 1) for each in singles), *fillers], is_training)
            except Exception as error:
                reasons.append(f"the task fails on a single sample ({brief(error)})")
            else:
                if agree:
                    return Singles([loss if count else 0.0 for loss, count in terms[: len(singles)]], largest=largest)
                reasons.insert(0, COUPLED)
        return Singles(None, reasons[0], largest)

    def _singles(self, batch: Batch, singles: list[tuple[Any, int]], is_training: bool) -> tuple[list[Term], bool]:
        """Their losses, and whether those add up. Batch norm and dropout, which hide that, are always off."""
        with self._beside():
            for layer in self.model.modules():
                layer.training = is_training and not (is_batch_norm(layer) or isinstance(layer, _DROPOUT))
            together = [self._mean(self._terms(batch.parts, seed)) for seed in range(DRAWS)]
            terms = self._terms(singles, 0)
        return terms, adds_up(self._mean(terms), together, rounding_of(self.step.passes.precision))

    @contextmanager
    def _beside(self) -> Iterator[None]:
        task = self.step.task_module.task
        with untouched(self.model), task.state_kept(), self.step.eagerly(), torch.set_grad_enabled(self.has_gradients):
            yield

    def _terms(self, parts: Sequence[tuple[Any, int]], seed: int) -> list[Term]:
        reseed(seed, self.group.device)
        terms, task_module = [], self.step.task_module
        for part, samples in parts:
            found = []
            for objective in self.step.objectives:
                task_module.use(objective.task)
                few = nullcontext() if samples > 1 else with_few_samples(self.model, samples)
                with autocast(self.group.device, self.step.passes.precision), few:
                    found.append(task_module(copy.deepcopy(part)))
            count = samples if found[0][2] is None or not samples else float(found[0][2])
            terms.append((sum(float(values["loss"]) for _, values, _ in found), count))
        return terms

    def _mean(self, terms: list[Term]) -> float:
        counted = [term for share in self.group.gather(terms) for term in share if term[1]]
        return sum(loss * count for loss, count in counted) / sum(count for _, count in counted) if counted else 0.0


def _largest(sample: object) -> float | None:
    tensors = (leaf for _, leaf in flat(sample, "") if isinstance(leaf, Tensor) and not leaf.is_nested)
    found = [each.to_dense().abs().max().float() for each in tensors if each.is_floating_point() and each.numel()]
    return float(torch.stack([each.cpu() for each in found]).max()) if found else None


def sample_of(value: Any, index: int, size: int, depth: int = 0) -> Any:
    """One sample of a batch of `size`, as a batch. Raises TypeError unless each field has a row for each sample."""
    if isinstance(value, Tensor) and value.shape[:1] == (size,):
        return value[index : index + 1]
    if isinstance(value, Mapping):
        fields = {name: sample_of(entry, index, size, depth + 1) for name, entry in value.items()}
        return fields if type(value) is dict else type(value)(fields)  # type: ignore[call-arg]
    if type(value) in (list, tuple) and depth and len(value) == size:
        return value[index : index + 1]
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([sample_of(entry, index, size, depth + 1) for entry in value])
    raise TypeError
