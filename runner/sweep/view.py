"""The jobs of a running sweep: a live table in a terminal, a line for each change in a pipe."""

import logging
import os
import time
from pathlib import Path

from rich.live import Live

from runner.config.spec import RunSpec
from runner.errors import ConfigError
from runner.report.runs import StoredRun
from runner.store.record import RunRecord
from runner.store.run_dir import RunDir, Torn
from runner.system.terminal import console, shown, table

log = logging.getLogger(__name__)


class JobView:
    def __init__(self, root: Path, planned: list[RunSpec], like: list[RunSpec] | None = None) -> None:
        self.root = root
        jobs = max(planned, like or [], key=len)
        self.common = set.intersection(*(set(job.overrides) for job in jobs)) if len(jobs) > 1 else set()
        self.rows = {job.directory: self._row(job, "waiting") for job in planned}
        self.running: dict[str, RunSpec] = {}
        self.drawn = 0.0
        screen = console()
        # No refresh thread: jobs are forked from this process.
        self.live = Live(console=screen, auto_refresh=False, transient=True) if screen.is_terminal else None

    def __enter__(self) -> "JobView":
        if self.live:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.live:
            self.live.stop()

    def started(self, job: RunSpec) -> None:
        self.running[job.directory] = job
        self._changed(job, "running")

    def ended(self, job: RunSpec) -> None:
        del self.running[job.directory]
        self._changed(job, None)

    def refresh(self) -> None:
        if not self.live or time.monotonic() - self.drawn < 0.25:
            return
        self.drawn = time.monotonic()
        for job in self.running.values():
            self.rows[job.directory] = self._row(job, "running")
        rows, room = list(self.rows.values()), max(self.live.console.height - 5, 3)
        active = next((index for index, row in enumerate(rows) if row[2] == "running"), 0)
        first = max(min(active - 1, len(rows) - room), 0)
        shown_table = table(["job", "overrides", "status", "step", "result"], rows[first : first + room])
        shown_table.caption = f"{sum(row[2] not in ('waiting', 'running') for row in rows)} of {len(rows)} done"
        self.live.update(shown_table, refresh=True)

    def _changed(self, job: RunSpec, status: str | None) -> None:
        name, overrides, status, _, result = self.rows[job.directory] = self._row(job, status)
        if not self.live:
            log.info(f"job {name} {status}: {'; '.join(filter(None, [overrides, result]))}")

    def _row(self, job: RunSpec, status: str | None) -> list[str]:
        record: RunRecord = {"status": "failed"}
        if status != "waiting":
            try:
                record = RunDir(job.directory).read()
            except ConfigError as error:
                record["error"] = str(error) if isinstance(error, Torn) else None
        metric = monitor["metric"] if (monitor := record.get("monitor")) else ""
        value = record.get("metrics", {}).get(metric)
        cause = "" if status else StoredRun(job.directory, record).cause
        return [
            os.path.relpath(job.directory, self.root),
            job.label(override for override in job.overrides if override not in self.common),
            status or record["status"],
            f"{record['step']}/{record['total_steps']}" if "total_steps" in record else "",
            cause or ("" if value is None else f"{metric} {shown(value)}"),
        ]
