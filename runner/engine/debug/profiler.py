"""`trainer.profile`: a trace of a few steps."""

import logging
import warnings
from pathlib import Path

from torch import profiler

from runner.engine.run import Run

log = logging.getLogger(__name__)
_SKIPPED, _TRACED = 5, 5


class Profiler:
    """A callback that lets the first steps warm up and traces the next."""

    def at_start(self, run: Run) -> None:
        left = run.engine_clock.total_steps - run.step
        self.first = run.step + max(min(_SKIPPED, left - _TRACED), 0)
        self.profile: profiler.profile | None = None
        self.after_step(run)

    def after_step(self, run: Run) -> None:
        if run.step == self.first:
            with warnings.catch_warnings(action="ignore"):
                self.profile = profiler.profile(record_shapes=True)
                self.profile.start()
        elif run.step == self.first + _TRACED:
            self.at_end(run)

    def at_end(self, run: Run) -> None:
        if self.profile:
            self.profile.stop()
            path = Path(run.directory, "profile", f"rank{run.group.rank}.trace.json")
            path.parent.mkdir(exist_ok=True)
            self.profile.export_chrome_trace(str(path))
            self.profile = None
            log.info(f"Trace of steps {self.first} to {run.step - 1}: {path}")
