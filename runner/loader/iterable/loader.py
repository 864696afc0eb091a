"""The loader of a stream: it knows the place of the latest batch that was taken, and goes back to a saved one."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from runner.config.checks import Count
from runner.errors import ConfigError, DataChanged, RunError
from runner.loader.iterable.cutting import Arrived, LogLine, Message, Replayed, StreamBatch, StreamSource
from runner.loader.iterable.stream import Place, SavedState
from runner.loader.multi_epoch import MultiEpoch
from runner.protocols import Batch
from runner.system.devices import CPU
from runner.system.progress import counted
from runner.system.seeding import random_state_kept

log = logging.getLogger(__name__)
_COMPARE_STEPS = 50
SAME_ON_ALL_RANKS = (
    "Every rank reads the whole stream and runner gives each its share, so take out any sharding by rank "
    "(such as split_dataset_by_node), and give the stream's own generators a fixed seed."
)

if TYPE_CHECKING:
    from runner.parallel.group import Group


class StreamLoader(MultiEpoch):
    """It has at most one worker, because several readers would not give one fixed order."""

    def __init__(
        self, source: StreamSource, device: torch.device, num_workers: int | None = None, prefetch: Count = 4
    ) -> None:
        super().__init__(source, device, num_workers, prefetch)
        self.num_workers = min(self.num_workers, 0 if source.dataset.not_copied else 1)
        self.cutter, self.stream = source, source.dataset
        self.group: Group | None = None  # the ranks that must read the same samples
        self.may_differ = False  # whether the user has accepted changed data
        self.place, self._samples = Place(source.order.seed), 0
        self.mark: SavedState | None = None
        self._turn = self._step = 0
        self._said: set[str] = set()

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        """The stream's next `stop - start` batches."""
        scores = self.cutter.repeats
        for self._step in range(start, stop):
            while not isinstance(cut := self._receive(), StreamBatch):
                pass
            self.place, self._samples = cut.place, cut.batch.samples
            if not scores and (self._step % _COMPARE_STEPS == 0 or self._step == stop - 1):
                self._compare()
            yield Batch([(self._move(part), samples) for part, samples in cut.batch.parts], self._samples)
        if scores:
            self._compare()

    def samples(self, step: int) -> list[int]:
        """Where the samples of the latest batch stand in their pass."""
        return list(range(self.place.offset - self._samples, self.place.offset))

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"place": list(self.place), "head": self.stream.head.checksum}
        if self.mark and self.mark.place.epoch == self.place.epoch:
            state |= {"marked": list(self.mark.place), "state": self.mark.state}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stream, goal = self.stream, Place(*state["place"])
        if not goal.offset or (goal == self.place and stream.not_copied):
            return
        if stream.repeats is not False and state["head"] != stream.head.checksum:
            self._differs("it begins with other samples", "from its first sample")
            return
        self.close()
        self.cutter.begin(goal, SavedState(Place(*state["marked"]), state["state"]) if "state" in state else None)
        self.mark, progress = None, counted(goal.offset, f"Replaying {stream.key}")
        with random_state_kept(CPU):
            while not isinstance(message := self._receive(), Arrived):
                if isinstance(message, Replayed):
                    list(islice(progress, message.samples))
        self.place, where = message.place, f"sample {goal.offset:,} of pass {goal.epoch + 1}"
        if self.place != goal:
            self._differs(f"up to {where} it gives other samples", "from there")
        elif message.start:
            verified = goal.offset - message.start
            log.info(f"{stream.key} continues after {where}, from its saved state, verified on {verified:,} samples.")
        else:
            log.info(f"{stream.key} continues after {where}, by replaying that pass.")

    def _differs(self, how: str, whence: str) -> None:
        finding = f"{self.stream.key} has changed, or is not reproducible: {how} than it did in the run."
        if self.stream.repeats and not self.may_differ:
            raise DataChanged(f"{finding}\nRestore the data, or resume with --accept-data to continue {whence}.")
        log.warning(f"{finding} It continues {whence}, so samples may come twice or not at all.")

    def _receive(self) -> Message:
        message: Any = self._read(self._turn, self.stream.dataset, self._step)
        self._turn += 1
        if isinstance(message, ConfigError):
            raise message
        if isinstance(message, SavedState):
            self.mark = message
        elif isinstance(message, LogLine) and message.text not in self._said:
            self._said.add(message.text)
            log.log(*message)
        return message

    def _compare(self) -> None:
        if self.group and len(set(self.group.gather(self.place))) > 1:
            raise RunError(
                f"{self.stream.key}: by sample {self.place.offset:,} of pass {self.place.epoch + 1}, the ranks have "
                f"read different samples. {SAME_ON_ALL_RANKS}"
            )
