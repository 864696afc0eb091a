"""What a loader is given: a data set as a function of the step."""

from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from runner.loader.augment import Augment
from runner.loader.items import NO_SAMPLE, ItemReader, Keys
from runner.loader.order import Order
from runner.loader.own_seeds import OwnSeeds
from runner.loader.waiting import Wait
from runner.protocols import Batch
from runner.system.seeding import Stream, derive, mix


def stacked(items: list[Any]) -> Any:
    """torch's `default_collate`, whose errors here name the key that replaces it."""
    try:
        if set(map(type, items)) == {tuple} and len(set(map(len, items))) == 1:
            return [_column(values) for values in zip(*items, strict=True)]
        return default_collate(items)
    except (TypeError, RuntimeError, KeyError) as error:
        error.add_note(
            "torch's default_collate joins samples of tensors and numbers that all have the same shapes and fields. "
            "For other samples, set data.collate to a function that pads or joins a list of them: "
            "data.collate=mine.collate, or collate= in Python."
        )
        raise


def _column(values: tuple[Any, ...]) -> Any:
    """Labels go through NumPy, since torch takes several times as long to read Python's numbers."""
    if type(values[0]) is int and set(map(type, values)) == {int}:
        return torch.from_numpy(np.array(values, np.int64))
    return default_collate(values)  # type: ignore[arg-type]


@lru_cache(maxsize=8)
def _epoch_key(seed: int, epoch: int) -> int:
    return derive(seed, Stream.SAMPLE, epoch)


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
    # The split's name, if the generators that the dataset and `collate` hold are seeded too. Their seeds depend on it.
    seeded_as: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.reading: MutableSequence[int] = [NO_SAMPLE]  # to name a sample that hangs; in a worker, shared memory
        split = self.seeded_as
        self._items = ItemReader(self.dataset, OwnSeeds(self._holder(), split) if split else None)
        self._collate_seeds = OwnSeeds(self.collate, f"{split} collate") if split and self.collate else None

    def __getitem__(self, step: int) -> Batch:
        with Wait(self.dataset, step, self.repeats, self.reading):
            return self.read(self.plan(step))

    def read(self, plan: StepSamples) -> Batch:
        epoch, samples, passes = plan
        key = _epoch_key(self.order.seed, epoch)
        parts = []
        for indices, seeds, count in passes:
            keys = Keys(key, seeds, mix(key, int(seeds[-1])))
            items = self._items(indices.tolist(), keys, self.reading, epoch)
            draws = self.augment.draws(self.order.seed, epoch, seeds) if self.augment else None
            parts.append((self._seeded_collated(items, draws, keys.last, epoch), count))
        return Batch(parts, samples)

    def plan(self, step: int) -> StepSamples:
        epoch, start, samples, spans = self.order.locate(step)
        epoch = 0 if self.repeats else epoch
        drawn = [(*self.order.drawn(epoch, start + span.start, start + span.stop), span.samples) for span in spans]
        return StepSamples(epoch, samples, drawn)

    def _holder(self) -> object:
        """Where the search for the dataset's own generators begins."""
        return self.dataset

    def _seeded_collated(self, items: list[Any], draws: torch.Tensor | None, key: int, epoch: int) -> Any:
        if (own := self._collate_seeds) is None:
            return self._collated(items, draws)

        def collate() -> Any:
            own.seed(key)
            return self._collated(items, draws)

        return own.during(collate, epoch)

    def _collated(self, items: list[Any], draws: torch.Tensor | None) -> Any:
        if draws is None:
            return (self.collate or stacked)(items)
        images = self.augment.each([torch.as_tensor(item[0]) for item in items], draws)
        if self.collate is None and isinstance(images, torch.Tensor):
            return [images, *stacked([tuple(item[1:]) for item in items])]
        augmented = [(image, *item[1:]) for image, item in zip(images, items, strict=True)]
        return (self.collate or stacked)(augmented)
