"""Reading a live set by index. An epoch has the samples that the set had when it began."""

import logging
from collections.abc import Callable, MutableSequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from runner.errors import RunError
from runner.loader.in_memory import holds_arrays
from runner.loader.items import ItemReader, Keys
from runner.loader.iterable.checksum import checksum
from runner.loader.order import Order
from runner.loader.sampled import Epoch
from runner.loader.source import Source, StepSamples
from runner.loader.waiting import Wait
from runner.protocols import Batch
from runner.system.seeding import Stream, derive, reseed

if TYPE_CHECKING:
    from runner.parallel.group import Group

log = logging.getLogger(__name__)


class _Once(ItemReader):
    """Reading an item may change a live set, so none is read twice to learn which generators it draws from."""

    def _read(self, indices: list[int], keys: Keys, reading: MutableSequence[int]) -> list[Any]:
        return self._each(indices, keys, reading, reseed)


class PoolSource(Source):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._items = _Once(self.dataset, self._items.own)

    def read(self, plan: StepSamples) -> Batch:
        if self.augment or not (holds_arrays(self) and isinstance(self.dataset, TensorDataset)):
            return super().read(plan)
        tensors = self.dataset.tensors
        parts = [([each[torch.from_numpy(indices)] for each in tensors], count) for indices, _, count in plan.passes]
        return Batch(parts, plan.samples)


class PoolReader:
    def __init__(self, source: PoolSource, group: "Group", sampler: Callable[[int], Epoch] | None = None) -> None:
        """`sampler` draws the epoch of a given number from the set as it is now."""
        self.source, self.group, self.sampler = source, group, sampler
        self.number, self.first_step, self.size = -1, 0, 0  # of the latest epoch
        self.epoch = Epoch(np.empty(0, np.int64), [0], False)
        self._step, self._has_shrunk = -1, False

    def read(self, step: int, order: Order) -> Batch:
        if step != self._step:
            self._advance(step)
        start, stop = self._bounds(step)
        indices = seeds = self.epoch.indices[start:stop]
        if self.sampler:
            seeds = indices + self.epoch.earlier[start:stop] * self.size
        spans = order.spans(stop - start)
        passes = [(indices[span.start : span.stop], seeds[span.start : span.stop], span.samples) for span in spans]
        reseed(derive(order.seed, Stream.LIVE, step, order.rank), self.group.device)  # Items may draw on the device.
        with Wait(self.source.dataset, step, False, self.source.reading):
            return self.source.read(StepSamples(self.number, stop - start, passes))

    def samples(self, step: int) -> list[int]:
        return self.epoch.indices[slice(*self._bounds(step))].tolist() if step >= self.first_step else []

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"epoch": self.number, "first_step": self.first_step, "size": self.size}
        if self.sampler:  # What it drew by, such as the samples' weights, may have changed since.
            state |= {"indices": torch.from_numpy(self.epoch.indices), "bounds": self.epoch.bounds}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.number, self.first_step, self.size = state["epoch"], state["first_step"], state["size"]
        if self.sampler:
            self.epoch = Epoch(state["indices"].numpy(), state["bounds"], False)
        elif self.size:
            self.epoch = self._shuffled()

    def _bounds(self, step: int) -> list[int]:
        position = step - self.first_step
        return self.epoch.bounds[position : position + 2]

    def _advance(self, step: int) -> None:
        """Begin an epoch if the last one is over, or if some of its samples are gone."""
        size, *others = sizes = self.group.gather(len(self.source.dataset))
        if any(other != size for other in others):
            raise RunError(
                f"data.train: at step {step} the ranks' live sets have {', '.join(map(str, sizes))} samples. They "
                "share one order, so they need one length. Add the same samples on each: run.gather collects them."
            )
        self._step, is_over = step, step - self.first_step >= self.epoch.steps
        if not is_over and size >= self.size:
            return
        if not (is_over or self._has_shrunk):
            self._has_shrunk = True
            log.info(f"data.train has become shorter before step {step}. Each time it does, a new epoch begins.")
        order = self.source.order
        if size < (order.batch_size if order.drop_last and not self.sampler else 1):
            raise RunError(
                f"data.train has {size} samples at step {step}, too few for a batch. Fill it earlier, such as in a "
                "callback's at_start" + (", or set loader.drop_last=false." if size else ".")
            )
        self.number, self.first_step, self.size = self.number + 1, step, size
        self.epoch = self.sampler(self.number) if self.sampler else self._shuffled()
        if self.sampler and len(set(self.group.gather(checksum(self.epoch.indices, 0)))) > 1:
            raise RunError(
                f"sampler: at step {step} the ranks drew different orders. Keep what it reads of data.train, such as "
                "sample_weights, equal on every rank: run.gather collects new values."
            )

    def _shuffled(self) -> Epoch:
        like = self.source.order
        order = Order(self.size, like.batch_size, like.seed, like.shuffle, like.drop_last)
        end = min(order.steps_per_epoch * order.batch_size, self.size)
        return Epoch(order.epoch(self.number), [*range(0, end, order.batch_size), end], False)
