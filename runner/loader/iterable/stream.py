"""A user's `IterableDataset`, with each pass as a function of the seed and the pass's number."""

import io
import logging
from collections.abc import Iterator, Sized
from contextlib import suppress
from functools import cached_property
from itertools import islice, tee
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from runner.errors import ConfigError
from runner.introspection.members import methods, read
from runner.loader.iterable.checksum import checksum
from runner.loader.iterable.copies import fresh_copy
from runner.loader.own_seeds import Held, States
from runner.protocols import DatasetMembers, Stateful
from runner.system import seeding
from runner.system.devices import CPU
from runner.system.internals import tree_map_only
from runner.system.progress import counted
from runner.system.seeding import derive, mix, random_state_kept, reseed

log = logging.getLogger(__name__)
HEAD = 32  # the first samples, whose checksum identifies the stream
MEASURED = 10_000  # samples that facts are measured on, where there is no length
_TRIAL = 13  # samples before the state that is tried; a prime, to fall inside the stream's own chunks


class Place(NamedTuple):
    """How far a pass has got."""

    seed: int
    epoch: int = 0
    offset: int = 0  # samples read in this pass
    checksum: int = 0  # of those


class SavedState(NamedTuple):
    place: Place
    state: bytes  # the stream's own `state_dict` there


class _PassSeeds(Held):
    """A stream's own generators in one pass. They are seeded only as it begins, so the stream may seed them itself.

    Copies of a stream share some of them, such as those in a closure. So each pass puts back its own states in turn.
    """

    latest: ClassVar["_PassSeeds | None"] = None
    _paused: States | None = None

    def take_turn(self) -> None:
        if self.generators and (before := _PassSeeds.latest) is not self:
            if before:
                before._paused = before.states()
            self.restore(self._paused or {})
            _PassSeeds.latest = self


class StreamPass:
    """One pass, from `place` on. It seeds the global generators for each sample. `seeded_as` is as for a `Source`."""

    def __init__(self, dataset: Any, place: Place, state: bytes | None = None, seeded_as: str | None = None) -> None:
        self.dataset, self.place, self.ended = dataset, place, False
        self._key = derive(place.seed, seeding.Stream.SAMPLE, place.epoch)
        reseed(self._key)
        self._own = _PassSeeds(dataset, seeded_as) if seeded_as else None
        if self._own:
            self._own.take_turn()
            self._own.seed(self._key)
        if set_epoch := getattr(dataset, "set_epoch", None):
            set_epoch(place.epoch)
        generators: States = {}
        if state is not None:
            saved = torch.load(io.BytesIO(state), weights_only=True)
            saved, generators = saved if self._own else (saved, {})
            dataset.load_state_dict(saved)
        self._samples = iter(dataset)
        if self._own:
            self._own.restore(generators)

    def __iter__(self) -> "StreamPass":
        return self

    def __next__(self) -> Any:
        seed, epoch, offset, before = self.place
        if self.ended:  # Some iterators would begin again.
            raise StopIteration
        reseed(mix(self._key, offset))
        if self._own:
            self._own.take_turn()
        try:
            sample = next(self._samples)
        except StopIteration:
            self.ended = True
            raise
        self.place = Place(seed, epoch, offset + 1, checksum(sample, before))
        return sample

    def skip(self, samples: int) -> Place:
        for _ in islice(self, samples):
            pass
        return self.place

    def mark(self) -> SavedState:
        """Serialises the state at once, because `state_dict` may return a dict that the stream goes on changing."""
        file, state = io.BytesIO(), tree_map_only(np.generic, np.generic.item, self.dataset.state_dict())
        if self._own:
            self._own.take_turn()
            state = state, tree_map_only(np.ndarray, np.ndarray.tolist, self._own.states())
        torch.save(state, file)
        return SavedState(self.place, file.getvalue())


class Stream(IterableDataset[Any]):
    """Wraps the user's `IterableDataset`, and finds out once whether it can be copied, counted and repeated."""

    def __init__(self, dataset: IterableDataset[Any], key: str, seed: int, seeds_generators: bool = False) -> None:
        self.seeded_as = key if seeds_generators else None
        self.dataset, self.key, self.name = dataset, key, type(dataset).__name__
        members = read(DatasetMembers, dataset)
        self.facts, self.classes, self.use_preprocessing = members.facts, members.classes, members.use_preprocessing
        self.tokens_per_sample = members.tokens_per_sample
        self.length: int | None = None
        with suppress(TypeError, NotImplementedError):  # A chain of streams has __len__ even if its parts have none.
            self.length = len(dataset) if isinstance(dataset, Sized) else None
        self.not_copied: str | None = None  # why it cannot be
        try:
            fresh_copy(dataset)
        except Exception as error:
            self.not_copied = _brief(error)
        self._only: Iterator[Any] | None = None
        with random_state_kept(CPU):
            if self.not_copied and key == "data.train" and not self.use_preprocessing:
                # Reading may use it up, so what is read before the first step is kept for training.
                self._only = StreamPass(dataset, Place(seed), None, self.seeded_as)
            self.head = self.look().skip(HEAD)
            self.repeats = None if self._only else self.look().skip(HEAD) == self.head  # None: not known
        if not self.head.offset or self.length == 0:
            raise ConfigError(f"{key}: {self.name} is empty. Check its files and its split.")
        self.opening = Opening(self)

    def __iter__(self) -> Iterator[Any]:
        return self.look()

    def open(self, place: Place, state: bytes | None = None) -> StreamPass:
        """`place` is the start of a pass, or that of `state`."""
        if only := self._only:
            self._only = self.opening.reading = None  # Either would keep every sample from here on in memory.
            if not place.epoch:
                return StreamPass(only, place)
        return StreamPass(self.dataset if self.not_copied else fresh_copy(self.dataset), place, state, self.seeded_as)

    def look(self, seed: int = 0) -> StreamPass:
        """The first pass, for checks before training. It does not use up a stream that can be read only once."""
        if self._only is None:
            return self.open(Place(seed))
        self._only, samples = tee(self._only)
        return StreamPass(samples, Place(seed))

    def first(self, samples: int, seed: int = 0) -> list[Any]:
        with random_state_kept(CPU):
            found = list(islice(self.look(seed), samples))
        if not found:
            raise self.used_up()
        return found

    def used_up(self) -> ConfigError:
        return ConfigError(
            f"{self.key}: {self.name} is used up by reading, and must be read more than once. "
            "Have its __iter__ begin again each time."
        )

    def count(self, most: int, seed: int = 0) -> Place:
        """Where the first pass ends, or where it is after `most` samples."""
        with random_state_kept(CPU):
            reading = self.look(seed)
            for _ in zip(counted(most, f"Counting {self.key}, as far as it goes"), reading, strict=False):
                pass
            return reading.place

    @cached_property
    def why_replayed(self) -> str | None:
        """Why a resume must replay the pass. None if a trial shows that the stream's own `state_dict` works."""
        if missing := {"state_dict", "load_state_dict"} - methods(Stateful, self.dataset).keys():
            return f"it has no {max(missing)}()"
        if self.not_copied:
            return "its state_dict() cannot be tried on a copy"
        if not self.repeats:
            return "its state_dict() cannot be verified"
        with random_state_kept(CPU):
            reading = self.look()
            reading.skip(min(_TRIAL, self.head.offset // 2))
            try:
                mark = reading.mark()
                found = self.open(*mark).skip(HEAD)
            except Exception as error:
                return f"its state, which must be tensors, numbers, text, lists and dicts, fails ({_brief(error)})"
            return None if found == reading.skip(HEAD) else "its state_dict() does not bring back the same samples"


class Opening:
    """The stream's first samples by index, for measuring things such as the number of classes. Read it in order."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.reading: StreamPass | None = None

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        with random_state_kept(CPU):
            reading, self.reading = self.reading, None
            if reading is None or reading.place.offset > index:
                reading = self.stream.look()
            reading.skip(index - reading.place.offset)
            for sample in reading:
                self.reading = reading if 0 < index < len(self) - 1 else None  # It may hold a large buffer.
                return sample
        raise IndexError(f"{self.stream.key} has no sample {index}")

    @cached_property
    def _size(self) -> int:
        stream = self.stream
        most = MEASURED if stream.length is None or stream.not_copied else stream.length
        if (size := stream.count(most + 1).offset) > most:
            log.warning(
                f"{stream.key}: values left as auto, such as the number of classes, are measured on its first "
                f"{most:,} samples. If those are not representative, set the values in the config."
            )
        return min(size, most)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:80]}"
