"""What a loader is given: a data set as a function of the step."""

import logging
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from runner.loader.augment import Augment
from runner.loader.order import Order
from runner.protocols import Batch
from runner.seeding import Stream, derive, mix, reseed

log = logging.getLogger(__name__)
NO_SAMPLE = -1
_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


@dataclass
class Source:
    """A data set as a function from the step to its batch, read one sample at a time."""

    dataset: Any
    order: Order
    collate: Callable[[list[Any]], Any] | None = None
    augment: Augment = field(default_factory=Augment)
    repeats: bool = False  # every epoch is the first again, as validation needs

    def __post_init__(self) -> None:
        self.reading: MutableSequence[int] = [NO_SAMPLE]  # to name a sample that hangs; in a worker, shared memory

    def __getitem__(self, step: int) -> Batch:
        epoch, start, samples, spans = self.order.locate(step)
        epoch = 0 if self.repeats else epoch
        key = derive(self.order.seed, Stream.SAMPLE, epoch)
        parts = []
        for span in spans:
            indices, seeds = self.order.drawn(epoch, start + span.start, start + span.stop)
            items = []
            for index, seed in zip(indices.tolist(), seeds.tolist(), strict=True):
                reseed(mix(key, seed))
                self.reading[0] = index
                items.append(self.dataset[index])
            self.reading[0] = NO_SAMPLE
            if self.augment:
                draws = self.augment.draws(self.order.seed, epoch, seeds)
                items = [
                    (self.augment(torch.as_tensor(image)[None], draw[None])[0], *rest)
                    for (image, *rest), draw in zip(items, draws, strict=True)
                ]
            parts.append(((self.collate or default_collate)(items), span.samples))
        return Batch(parts, samples)


def to_device(value: Any, device: torch.device) -> Any:
    """Move the tensors in `value`. A batch of the user's own class is moved by its `to` method."""
    if device.type == "cpu":
        return value

    def move(leaf: Any) -> Any:
        if not torch.is_tensor(leaf):
            return leaf.to(device)
        if device.type == "mps" and leaf.dtype in _SINGLE:
            leaf = leaf.to(_narrower(leaf.dtype))
        return leaf.to(device, non_blocking=device.type == "cuda")

    return tree_map_only(lambda leaf: hasattr(leaf, "to"), move, value)


@cache  # so that it is said once
def _narrower(dtype: torch.dtype) -> torch.dtype:
    log.warning(f"MPS has no {dtype}, so such data is rounded to {_SINGLE[dtype]}. trainer.device=cpu keeps it.")
    return _SINGLE[dtype]
