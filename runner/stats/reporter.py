"""Writing rows to train.log, metrics.jsonl, the progress bar and the tracker."""

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from runner.errors import own_frames
from runner.introspection.members import methods
from runner.protocols import Logger
from runner.stats.console import ProgressBar, rows_log
from runner.stats.notebook import NotebookBar
from runner.store.losses import LossFile, keep_losses_before
from runner.store.run_dir import RunDir, row_kind
from runner.system.files import finite, write_error, write_text

log = logging.getLogger(__name__)
_ROW_LINE = re.compile(r'(json_stats|val|test|freezer|guard): (?:iter |.*?"iter": )(\d+)')


@dataclass(frozen=True)
class RunInfo:
    """What a tracker may want to know of the run; it asks for it with `run: auto`."""

    directory: Path
    config: dict[str, Any]
    start: int  # the first step that this process runs


class Tracker:
    """Guards a `logger` component: it needs only some of the methods, and its failure never stops training."""

    def __init__(self, component: Any = None) -> None:
        self.component = component
        self._methods = methods(Logger, component)

    def has(self, method: str) -> bool:
        return method in self._methods

    def show_samples(self, step: int, name: str, images: list[Tensor]) -> None:
        """Pictures of the user's data that nobody asked for, which therefore never go to a service."""
        if not getattr(self.component, "is_service", False):
            self.call("images", step, name, images)

    def replay(self, rows: Iterable[dict[str, Any]]) -> None:
        for row in rows:
            numbers = {name: value for name, value in row.items() if isinstance(value, int | float) and name != "iter"}
            self.call("scalars", row["iter"], numbers)

    def call(self, method: str, *arguments: Any) -> None:
        if not self.has(method):
            return
        try:
            self._methods[method](*arguments)
        except Exception as error:
            log.warning(
                f"The logger failed and is now off; metrics.jsonl is still written. {error!r}{own_frames(error)}"
            )
            broken, self.component, self._methods = self.component, None, {}
            with suppress(Exception):
                broken.close("failed")


class Reporter:
    """Only rank 0 writes. The other ranks have a Reporter without a directory, which does nothing."""

    def __init__(
        self,
        run: RunDir | None,
        tracker: Tracker,
        bar: ProgressBar | NotebookBar | None = None,
        losses: LossFile | None = None,
    ) -> None:
        self.run, self.tracker, self.bar, self.losses = run, tracker, bar, losses
        self.file = run.metrics.open("a", encoding="utf-8", buffering=1) if run else None

    def step_losses(self, losses: Mapping[int, float]) -> None:
        if self.losses:
            self.losses.add(losses)

    def training(self, row: dict[str, Any], extras: dict[str, float]) -> None:
        if self.file:
            rows_log.info("json_stats: %s", self._write(row))
            scalars = {name: value for name, value in row.items() if name not in ("iter", "eta")}
            self.tracker.call("scalars", row["iter"], scalars | extras)

    def validation(self, step: int, metrics: dict[str, float], split: str = "val") -> None:
        if self.file:
            self.values(step, metrics)
            rows_log.info("%s: iter %d: %s", split, step, ", ".join(f"{k} {v:.6g}" for k, v in metrics.items()))

    def values(self, step: int, values: dict[str, float]) -> None:
        if self.file:
            self._write(values | {"iter": step})
            self.tracker.call("scalars", step, values)

    def skipped(self, step: int, reason: str, samples: list[int]) -> None:
        if self.file:
            self._write({"iter": step, "skipped": reason, "samples": samples})
            listed = ", ".join(map(str, samples[:32])) + (", ..." if len(samples) > 32 else "")
            log.info(f"guard: iter {step}: skipped, because {reason}. Its samples: {listed}")

    def advance(self, step: int) -> None:
        if self.bar:
            self.bar.advance(step)

    def sync(self) -> None:
        """Put the rows on the disk, so that no checkpoint outlives a power cut without them."""
        if self.file:
            os.fsync(self.file.fileno())
        if self.losses:
            os.fsync(self.losses.file.fileno())

    def close(self, status: str) -> None:
        if self.bar:
            self.bar.close()
        self.tracker.call("close", status)
        if self.losses:
            self.losses.file.close()
        if self.file:
            with suppress(OSError):  # It fails only where a write has failed and said so.
                self.file.close()

    def _write(self, row: dict[str, Any]) -> str:
        assert self.file
        line = json.dumps(finite(row), sort_keys=True)
        try:
            self.file.write(line + "\n")
        except OSError as error:
            raise write_error(Path(self.file.name), error) from error
        if self.bar:
            self.bar.values.update(row)
        return line


def rewind_logs(run: RunDir, step: int, line_owed: bool = False, validation_owed: bool = False) -> None:
    """Remove the lines that a resume writes again: those from `step` on, and any still due for the step before."""
    ends = {"json_stats": step - line_owed, "val": step - validation_owed, "test": 0}

    keep_losses_before(run.losses, step)
    if run.metrics.exists():
        rows = (row for row, _ in run.lines() if row and row["iter"] < ends.get(row_kind(row), step))
        write_text(run.metrics, "".join(json.dumps(row, sort_keys=True) + "\n" for row in rows))
    if run.log.exists():
        lines = run.log.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]
        kept = (line for line in lines if not (m := _ROW_LINE.match(line)) or int(m[2]) < ends.get(m[1], step))
        write_text(run.log, "".join(line + "\n" for line in kept))
