"""Reading a live `IterableDataset`: one iterator for each pass, from which every step takes its batch."""

import copy
import logging
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from runner.errors import RunError
from runner.loader.items import NO_SAMPLE
from runner.loader.iterable.checksum import checksum
from runner.loader.iterable.copies import fresh_copy
from runner.loader.order import Order
from runner.loader.source import Source
from runner.loader.waiting import Wait
from runner.protocols import Batch
from runner.system.seeding import Stream, derive, mix, reseed

if TYPE_CHECKING:
    from runner.parallel.group import Group

log = logging.getLogger(__name__)
_TRIAL = 3  # samples before the state that is tried, and after it


class Cutter(Source):
    def cut(self, number: int, start: int, samples: list[Any], order: Order) -> Batch:
        """This rank's passes over `samples`, which stand from `start` on in the stream's pass `number`."""
        parts = []
        for span in order.spans(len(samples)):
            places = start + np.arange(span.start, span.stop)
            draws = self.augment.draws(order.seed, number, places) if self.augment else None
            reseed(key := derive(order.seed, Stream.ORDER, number, start + span.start))  # A collate function may draw.
            parts.append((self._seeded_collated(samples[span.start : span.stop], draws, key, number), span.samples))
        return Batch(parts, len(samples))


class StreamReader:
    """Every rank reads the whole batch and keeps its share, so the samples do not depend on the number of ranks."""

    def __init__(self, source: Cutter, group: "Group", on_resume: Callable[[], None]) -> None:
        """`on_resume` is called before the first sample that follows a checkpoint is read."""
        self.source, self.group, self.on_resume = source, group, on_resume
        self.number = self.offset = 0  # of the pass, and the samples read in it
        self._samples: Iterator[Any] | None = None
        self._grad_mode = True
        self._step, self._is_resumed, self._is_compared = -1, False, group.size == 1
        self._latest: tuple[int, int, list[Any]] = (0, 0, [])  # the pass, the first sample's place, and the samples

    def read(self, step: int, order: Order) -> Batch:
        if step != self._step:
            with Wait(self.source.dataset, step, False, self.source.reading):
                self._latest, self._step = self._next_batch(step), step
            self._compare(step)
        return self.source.cut(*self._latest, order)

    def samples(self, step: int) -> list[int]:
        """Their places in their pass."""
        _, start, samples = self._latest
        return list(range(start, start + len(samples))) if step == self._step else []

    def state_dict(self) -> dict[str, Any]:
        return {"pass": self.number, "offset": self.offset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The stream's own state is loaded after this, since its `set_epoch` may reset that."""
        self.number, self.offset, self._is_resumed = state["pass"], state["offset"], bool(state["offset"])
        self._end_iterator()
        if self.offset:
            self._set_epoch()

    def _next_batch(self, step: int) -> tuple[int, int, list[Any]]:
        if self._is_resumed:
            self._is_resumed = False
            self.on_resume()
        order = self.source.order
        while True:
            number, start = self.number, self.offset
            samples = self._take(order.batch_size)
            if len(samples) == order.batch_size or (samples and not order.drop_last):
                return number, start, samples
            if start == 0:
                raise RunError(
                    f"data.train gives {len(samples)} samples in a new pass at step {step}, too few for a batch. Have "
                    "its __iter__ begin again each time, or go on for ever."
                )

    def _take(self, size: int) -> list[Any]:
        samples, reading = [], self.source.reading
        key = derive(self.source.order.seed, Stream.SAMPLE, self.number)
        # A generator that yields inside `torch.no_grad()` would leave gradients off for the step.
        with torch.set_grad_enabled(self._grad_mode):
            if self._samples is None:
                reseed(key, self.group.device)
                if not self.offset:
                    self._set_epoch()
                self._samples = iter(self.source.dataset)
            for reading[0] in range(self.offset, self.offset + size):
                reseed(mix(key, reading[0]), self.group.device)
                try:
                    samples.append(next(self._samples))
                except StopIteration:
                    break
            self._grad_mode = torch.is_grad_enabled()
        reading[0] = NO_SAMPLE
        self.offset += len(samples)
        if len(samples) < size:
            self.number, self.offset = self.number + 1, 0
            self._end_iterator()
        return samples

    def _end_iterator(self) -> None:
        with torch.enable_grad():  # As it is freed, a generator leaves its `torch.no_grad()`.
            self._samples, self._grad_mode = None, True

    def _set_epoch(self) -> None:
        if set_epoch := getattr(self.source.dataset, "set_epoch", None):
            set_epoch(self.number)

    def _compare(self, step: int) -> None:
        samples = self._latest[2]
        found = self.group.gather((len(samples), 0 if self._is_compared else checksum(samples, 0)))
        self._is_compared = True
        if len({count for count, _ in found}) > 1:
            raise RunError(
                f"data.train: at step {step} the stream has ended on some ranks and not on others. Every rank reads "
                "the whole batch and keeps its share, so let it give the same samples on all, or go on for ever."
            )
        if len(set(found)) > 1:
            log.warning(
                "data.train gives each rank other samples. Every rank reads the whole batch and keeps only its share, "
                "so a stream that is sharded by rank loses samples. Take any such sharding out."
            )


def state_brings_back_samples(dataset: Any, device: torch.device, *shared: object) -> bool | None:
    """Whether a new iterator goes on from the stream's `state_dict` as the old one does. None if that cannot be tried.

    It is tried on copies, which have the objects `shared` in common with the stream.
    """

    def read(samples: Iterator[Any]) -> int:
        reseed(0, device)
        return checksum(list(islice(samples, _TRIAL)), 0)

    try:
        first, second = fresh_copy(dataset, *shared), fresh_copy(dataset, *shared)
        reseed(0, device)
        samples = iter(first)
        if len(list(islice(samples, _TRIAL))) < _TRIAL:
            return None
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        reseed(0, device)
        again = iter(second)
        return read(samples) == read(again)
    except Exception:  # Such as a stream with an open connection, which cannot be copied.
        return None
