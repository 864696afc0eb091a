"""The loader of a live set. It reads a batch only when the step asks for it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

import torch

from runner.loader.order import Order
from runner.protocols import Batch
from runner.system.devices import to_device


class Reader(Protocol):
    """Knows how far training has got in a live set. Every rank makes the same calls."""

    def read(self, step: int, order: Order) -> Batch:
        """`order` cuts the batch into passes. The latest step may be asked for again, with other passes."""

    def samples(self, step: int) -> list[int]:
        """Those of the latest step's global batch."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class Live:
    def __init__(
        self, reader: Reader, order: Order, device: torch.device, after_reading: Callable[[], None], passes: int
    ) -> None:
        self.reader, self.order = reader, replace(order, accumulate=passes)
        self.device, self.after_reading = device, after_reading

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        for step in range(start, stop):
            batch = self.reader.read(step, self.order)
            self.after_reading()
            yield Batch([(to_device(part, self.device), samples) for part, samples in batch.parts], batch.samples)

    def ready(self) -> int:
        return 0

    def close(self) -> None:
        pass
