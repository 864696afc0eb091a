"""What a loader is given: a data set as a function of the step."""

from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from runner.loader.augment import Augment
from runner.loader.items import NO_SAMPLE, ItemReader
from runner.loader.order import Order
from runner.loader.waiting import Wait
from runner.protocols import Batch
from runner.system.seeding import Stream, derive, mix


def stacked(items: list[Any]) -> Any:
    """torch's `default_collate`, whose errors here name the key that replaces it."""
    try:
        return default_collate(items)
    except (TypeError, RuntimeError, KeyError) as error:
        error.add_note(
            "torch's default_collate joins samples of tensors and numbers that all have the same shapes and fields. "
            "For other samples, set data.collate to a function that pads or joins a list of them: "
            "data.collate=mine.collate, or collate= in Python."
        )
        raise


class StepSamples(NamedTuple):
    """Which samples a step has on this rank."""

    epoch: int
    samples: int  # of the global batch
    passes: list[tuple[np.ndarray, np.ndarray, int]]  # indices, the numbers that seed them, and the count


@dataclass
class Source:
    """A data set as a function from the step to its batch."""

    dataset: Any
    order: Order
    collate: Callable[[list[Any]], Any] | None = None
    augment: Augment = field(default_factory=Augment)
    repeats: bool = False  # every epoch is the first again, as validation needs

    def __post_init__(self) -> None:
        self.reading: MutableSequence[int] = [NO_SAMPLE]  # to name a sample that hangs; in a worker, shared memory
        self._items = ItemReader(self.dataset)

    def __getitem__(self, step: int) -> Batch:
        with Wait(self.dataset, step, self.repeats, self.reading):
            return self.read(self.plan(step))

    def read(self, plan: StepSamples) -> Batch:
        epoch, samples, passes = plan
        key = derive(self.order.seed, Stream.SAMPLE, epoch)
        parts = []
        for indices, seeds, count in passes:
            keys = mix(key, seeds.astype(np.uint64)).tolist()
            items = self._items(indices.tolist(), keys, self.reading)
            draws = self.augment.draws(self.order.seed, epoch, seeds) if self.augment else None
            parts.append((self._collated(items, draws), count))
        return Batch(parts, samples)

    def plan(self, step: int) -> StepSamples:
        epoch, start, samples, spans = self.order.locate(step)
        epoch = 0 if self.repeats else epoch
        drawn = [(*self.order.drawn(epoch, start + span.start, start + span.stop), span.samples) for span in spans]
        return StepSamples(epoch, samples, drawn)

    def _collated(self, items: list[Any], draws: torch.Tensor | None) -> Any:
        if draws is None:
            return (self.collate or stacked)(items)
        images = self.augment.each([torch.as_tensor(item[0]) for item in items], draws)
        if self.collate is None and isinstance(images, torch.Tensor):
            return [images, *stacked([tuple(item[1:]) for item in items])]
        augmented = [(image, *item[1:]) for image, item in zip(images, items, strict=True)]
        return (self.collate or stacked)(augmented)
