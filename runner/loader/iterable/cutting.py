"""Cutting a stream into global batches, and finding a place in it again. This may run in a worker."""

import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data._utils import worker

from runner.errors import ConfigError
from runner.loader.items import NO_SAMPLE
from runner.loader.iterable.stream import Place, SavedState, Stream, StreamPass
from runner.loader.source import Source
from runner.protocols import Batch
from runner.system import seeding
from runner.system.seeding import derive, reseed

_CLOSEST, _FARTHEST = 32, 1024  # samples between two saved states
_BYTES_PER_SAMPLE = 1024  # A larger state is taken more rarely.
_CHUNK = 256  # samples that are replayed between two reports of progress


class StreamBatch(NamedTuple):
    batch: Batch
    place: Place  # after it


class LogLine(NamedTuple):
    level: int
    text: str


class Replayed(NamedTuple):
    samples: int


class Arrived(NamedTuple):
    place: Place
    start: int  # the offset from which it has read


# Messages keep the stream's order, so a checkpoint holds the state of its own step however far a worker reads ahead.
Message = StreamBatch | SavedState | LogLine | Replayed | Arrived


@dataclass
class StreamSource(Source):
    """Gives the next message, whatever the index."""

    dataset: Stream
    end: Place | None = field(default=None, kw_only=True)  # of every pass, in validation

    def __post_init__(self) -> None:
        self.seeded_as = self.dataset.seeded_as
        super().__post_init__()
        self.begin(Place(self.order.seed))

    def begin(self, place: Place, mark: SavedState | None = None) -> None:
        self._goal, self._mark = place, mark
        self._messages: Iterator[Message] | None = None
        self._newest: SavedState | None = None

    def __getitem__(self, turn: int) -> Message:  # type: ignore[override]
        if self._messages is None:
            worker._worker_info = None  # So a stream neither shards nor seeds itself by its worker.
            self._messages = self._scoring(self.end) if self.end else self._training()
        return next(self._messages)

    def _scoring(self, end: Place) -> Iterator[Message]:
        stream = self.dataset
        while True:
            reading = stream.open(Place(end.seed))
            while left := end.offset - reading.place.offset:
                samples = self._take(reading, min(left, self.order.batch_size))
                if reading.ended:
                    raise ConfigError(
                        f"{stream.key} has ended after {reading.place.offset:,} samples, and had {end.offset:,} "
                        "before. Have its __iter__ give the same samples each time."
                    )
                if reading.place.offset == end.offset and reading.place != end:
                    text = (
                        f"{stream.key} gives different samples each time it is read, so its scores may not be "
                        "comparable."
                    )
                    yield LogLine(logging.WARNING, text)
                yield self._cut(samples, reading.place)

    def _training(self) -> Iterator[Message]:
        stream, order = self.dataset, self.order
        reading = yield from self._seek()
        began = None  # the checksum of the first batch of the pass before
        while True:
            samples, place = self._take(reading, order.batch_size), reading.place
            if stream.length and (place.offset > stream.length or (reading.ended and place.offset < stream.length)):
                yield LogLine(
                    logging.WARNING,
                    f"{stream.key} does not end after the {stream.length:,} samples that its __len__ states. It is "
                    f"read to its own end, and an epoch stays {order.steps_per_epoch} steps.",
                )
            if len(samples) == order.batch_size or (samples and not order.drop_last):
                if place.offset == len(samples):
                    if began == place.checksum:
                        yield LogLine(
                            logging.INFO,
                            f"{stream.key}: this pass begins with the same samples as the one before. For a new "
                            "order, shuffle by the number that set_epoch(epoch) gets, or with the global generators.",
                        )
                    began = place.checksum
                yield from self._marks(reading)
                yield self._cut(samples, place)
            elif place.offset == len(samples):
                raise ConfigError(
                    f"{stream.key} gives no batch in pass {place.epoch + 1}, so it seems to be used up. Have its "
                    "__iter__ begin again each time, or lower trainer.max_steps."
                )
            if reading.ended:
                if stream.length is None and place.epoch == self._goal.epoch:
                    text = f"{stream.key} has ended after {place.offset:,} samples. A new pass begins at each end."
                    yield LogLine(logging.INFO, text)
                reading, self._newest = stream.open(Place(order.seed, place.epoch + 1)), None

    def _seek(self) -> Generator[Message, None, StreamPass]:
        """Goes to the checkpoint's place: from a saved state if that gives the run's samples, or else by replay."""
        stream, goal, mark = self.dataset, self._goal, self._mark
        if mark and not stream.why_replayed:
            try:
                reading = stream.open(*mark)
                yield from self._replay(reading, goal.offset, marks=False)
                fault = None if reading.place == goal else "gives other samples than the run had"
            except Exception as error:
                fault = f"fails ({type(error).__name__}: {error})"
            if fault is None:
                yield mark
                yield Arrived(goal, mark.place.offset)
                return reading
            yield LogLine(logging.INFO, f"{stream.key}: its saved state {fault}, so the pass is replayed.")
        reading = stream.open(Place(goal.seed, goal.epoch))
        yield from self._replay(reading, goal.offset, marks=True)
        yield Arrived(reading.place, 0)
        return reading

    def _replay(self, reading: StreamPass, offset: int, marks: bool) -> Iterator[Message]:
        while (start := reading.place.offset) < offset and not reading.ended:
            for _ in range(min(offset - start, _CHUNK)):
                self._take(reading, 1)
            if marks:
                yield from self._marks(reading)
            yield Replayed(reading.place.offset - start)

    def _marks(self, reading: StreamPass) -> Iterator[Message]:
        """Saves the stream's state now and then. Yields the previous one, which the samples since can verify."""
        if self.order.rank or self.dataset.why_replayed or reading.ended:
            return
        before, offset = self._newest, reading.place.offset
        apart = max(min(offset // 8, _FARTHEST), _CLOSEST, len(before.state) // _BYTES_PER_SAMPLE if before else 0)
        if offset - (before.place.offset if before else 0) >= apart:
            self._newest = reading.mark()
            if before:
                yield before

    def _take(self, reading: StreamPass, size: int) -> list[Any]:
        samples = []
        for self.reading[0] in range(reading.place.offset, reading.place.offset + size):
            try:
                samples.append(next(reading))
            except StopIteration:
                break
        self.reading[0] = NO_SAMPLE
        return samples

    def _cut(self, samples: list[Any], place: Place) -> StreamBatch:
        start, parts = place.offset - len(samples), []
        for span in self.order.spans(len(samples)):
            places, key = start + np.arange(span.start, span.stop), (place.seed, place.epoch)
            draws = self.augment.draws(*key, places) if self.augment else None
            reseed(
                seed := derive(place.seed, seeding.Stream.ORDER, place.epoch, start + span.start)
            )  # A collate may draw.
            parts.append(
                (self._seeded_collated(samples[span.start : span.stop], draws, seed, place.epoch), span.samples)
            )
        return StreamBatch(Batch(parts, len(samples)), place)
