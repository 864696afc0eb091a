"""Telling from a thread's stack whether it waits for a batch, so that reading one needs no timer."""

from collections.abc import Sequence
from types import FrameType

from runner.loader.items import NO_SAMPLE, WHOLE_BATCH
from runner.loader.multi_epoch import MultiEpoch
from runner.loader.source import Source

_READS = (MultiEpoch._read.__code__, Source.__getitem__.__code__)


def read_in(stack: Sequence[FrameType]) -> FrameType | None:
    """The call that reads a batch, or waits for a worker's. A person in the debugger is no hung read."""
    if any(frame.f_globals.get("__name__") == "bdb" for frame in stack):
        return None
    return next((frame for frame in stack if frame.f_code in _READS), None)


def describe(read: FrameType) -> str:
    reader, step = read.f_locals["self"], read.f_locals["step"]
    source = reader if isinstance(reader, Source) else reader.reader
    worker = None if isinstance(reader, Source) else reader.worker_for(step)
    sample = (source.reading if worker is None else reader.reading[worker])[0]
    who = "The loader" if worker is None else f"Loader worker {worker}"
    dataset, step = (source.dataset, step) if isinstance(reader, Source) else reader.awaited(step)
    data = f"the {'validation or test' if source.repeats else 'training'} data ({type(dataset).__name__})"
    batch = f"batch {step}" if source.repeats else f"the batch of step {step}"
    if sample == NO_SAMPLE:
        return f"{who} hangs while it puts together {batch} of {data}, and not in any one sample"
    if sample == WHOLE_BATCH:
        return f"{who} hangs in __getitems__ of {data}, for {batch}"
    return f"{who} hangs in sample {sample} of {data}, for {batch}"
