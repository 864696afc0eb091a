"""A loader whose passes can be made smaller in the middle of a step, for `trainer.accumulate=auto`."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from runner.loader.iterable.loader import StreamLoader
from runner.protocols import Batch, Loader


class Resizable:
    """After a change it makes a new loader and reads the step again, because padding depends on a pass's samples."""

    def __init__(self, make: Callable[[int], Loader], share: int, limit: int | None = None) -> None:
        """`make` gets the number of passes. `share` is one rank's samples in a step, and `limit` those in a pass."""
        self.make, self.share, self.limit = make, share, min(limit or share, share)
        self.loader = make(self.passes)
        self._batches: Iterator[Batch] | None = None  # None once the loader has been replaced
        self._step = self._stop = 0
        self._place: dict[str, Any] | None = None  # of a stream, before the latest batch

    @property
    def passes(self) -> int:
        return math.ceil(self.share / self.limit)

    def limit_to(self, limit: int | None) -> None:
        if limit and limit < self.limit:
            self.limit = limit
            self.loader.close()
            del self.loader  # It may hold the data set on the device.
            self._batches = None
            self.loader = self.make(self.passes)

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        self._batches, self._stop = iter(self.loader.batches(start, stop)), stop
        for self._step in range(start, stop):
            self._place = self.state_dict() if isinstance(self.loader, StreamLoader) else None
            yield next(self._batches)
        next(self._batches, None)  # A loader may have work to do after its last batch.

    def cut_again(self, batch: Batch) -> None:
        """If the limit has changed since `batch`, the latest one, was read, give it the new passes."""
        if self._batches is None:
            batch.parts.clear()
            if self._place:
                self.load_state_dict(self._place)
            self._batches = iter(self.loader.batches(self._step, self._stop))
            batch.parts.extend(next(self._batches).parts)

    def ready(self) -> int:
        return self.loader.ready()

    def close(self) -> None:
        self.loader.close()

    # These apply only if the data is a stream.

    def samples(self, step: int) -> list[int]:
        return self._stream.samples(step)

    def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stream.load_state_dict(state)

    @property
    def _stream(self) -> StreamLoader:
        assert isinstance(self.loader, StreamLoader)
        return self.loader
