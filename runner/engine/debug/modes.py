"""What the options of `debug` add to a run."""

import copy
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from runner.checkpoint.files import read_checkpoint
from runner.checkpoint.saving import Checkpoints
from runner.engine.run import Run
from runner.protocols import Batch, Loader

log = logging.getLogger(__name__)
SMOKE_STEPS = 4
SMOKE_BATCHES = 2  # of the test set


class Smoke:
    """A callback that has the run saved and restored after its first steps, and ends it a few steps later."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self.checkpoints = checkpoints

    def after_step(self, run: Run) -> None:
        if run.step == min(SMOKE_STEPS // 2, run.engine_clock.total_steps):
            checkpoints = self.checkpoints
            checkpoints.save(run.step, numbered=True, best=False, before=lambda: None)
            checkpoints.wait()
            run.group.gather(None)  # The other ranks read what the leader has written.
            checkpoints.restore(read_checkpoint(checkpoints.run.checkpoints / checkpoints.settings.file_name(run.step)))
            log.info(f"debug=smoke: saved and restored after {run.step} steps.")
        if run.step >= SMOKE_STEPS:
            run.stop("debug=smoke")


class FirstBatch:
    """A loader that gives the first step's batch at every step."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        batch = next(iter(self.loader.batches(0, 1)))
        for _ in range(start, stop):
            yield copy.deepcopy(batch)  # A task may change its batch in place.

    def ready(self) -> int:
        return 0

    def close(self) -> None:
        self.loader.close()


@contextmanager
def breakpoints_off() -> Iterator[None]:
    hook, sys.breakpointhook = sys.breakpointhook, lambda *arguments, **keywords: None
    try:
        yield
    finally:
        sys.breakpointhook = hook
