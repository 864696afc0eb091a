"""Records which batch each thread is waiting for, so that the watchdog can name a read that hangs."""

from collections.abc import Sequence
from dataclasses import dataclass
from threading import get_ident

from runner.loader.items import NO_SAMPLE, WHOLE_BATCH


@dataclass(eq=False, slots=True)
class Wait:
    """While entered, it stands in `waits`. One that is entered inside another has no effect."""

    dataset: object
    step: int
    is_scored: bool  # validation or test data
    reading: Sequence[int]  # the reader's `Source.reading`
    worker: int | None = None

    def __enter__(self) -> None:
        waits.setdefault(get_ident(), self)

    def __exit__(self, *_: object) -> None:
        if waits.get(get_ident()) is self:
            del waits[get_ident()]

    def describe(self) -> str:
        who = "The loader" if self.worker is None else f"Loader worker {self.worker}"
        data = f"the {'validation or test' if self.is_scored else 'training'} data ({type(self.dataset).__name__})"
        batch = f"batch {self.step}" if self.is_scored else f"the batch of step {self.step}"
        if (sample := self.reading[0]) == NO_SAMPLE:
            return f"{who} hangs while it puts together {batch} of {data}, and not in any one sample"
        return (
            f"{who} hangs in {'__getitems__' if sample == WHOLE_BATCH else f'sample {sample}'} of {data}, for {batch}"
        )


waits: dict[int, Wait] = {}  # by thread
