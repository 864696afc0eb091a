"""`data=none`: the task gets a number of samples as its batch, and draws them itself."""

from collections.abc import Iterator
from dataclasses import dataclass

from runner.config.checks import Count
from runner.loader.order import Order
from runner.protocols import Batch


@dataclass(frozen=True)
class NoData:
    """Stands for so many samples that the task makes: in an epoch, or in a validation."""

    samples: Count

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> None:
        if not 0 <= index < self.samples:
            raise IndexError(index)


class Counts:
    """The loader of `NoData`. A rank that has no sample of its own is asked for one, which does not count."""

    def __init__(self, order: Order) -> None:
        self.order = order

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        for step in range(start, stop):
            _, _, samples, spans = self.order.locate(step)
            yield Batch([(span.stop - span.start, span.samples) for span in spans], samples)

    def ready(self) -> int:
        return 0

    def close(self) -> None:
        pass
