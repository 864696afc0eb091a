"""A sweep's directory: `sweep.json`, and the config of every job as it was when the job was planned."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config.spec import RunSpec
from runner.store.run_dir import FORMAT, RunDir, timestamp
from runner.store.sweep_record import StoredSweep
from runner.system.files import write_json
from runner.system.progress import counted

OnEnd = Callable[[RunSpec], None]  # called when a job's process has ended


class SweepDir(StoredSweep):
    def update(self, **changes: object) -> None:
        record = self.read() if self.exists() else {"format": FORMAT, "started": timestamp(), "jobs": []}
        write_json(self.record_file, {**record, **changes})

    def add(self, specs: list[RunSpec], **changes: object) -> None:
        """Plan more jobs. They count only once `sweep.json` lists them, so a kill adds all or none."""
        names = self.read()["jobs"] if self.exists() else []
        for index in counted(len(specs), "Storing the jobs' configs"):
            write_json(self.plan_file(len(names)), freeze(specs[index]))
            names.append(os.path.relpath(specs[index].directory, self.path))
        self.update(jobs=names, **changes)

    def has_trials_left(self) -> bool:
        """Whether it is a search that has not yet drawn all of its trials."""
        record = self.read()
        search = record.get("search")
        return search is not None and len(record["jobs"]) < search["n_trials"] * len(search.get("repeats") or [[]])

    def jobs(self) -> list[RunSpec]:
        return [thaw(self.plan(number), self.path / name) for number, name in enumerate(self.read()["jobs"])]


def freeze(spec: RunSpec) -> dict[str, Any]:
    """The plan of a job: its spec as JSON, without secrets."""
    return {"format": FORMAT, **spec.to_record(), "hydra_files": spec.stored_files()}


def thaw(plan: dict[str, Any], directory: Path) -> RunSpec:
    """The spec of a plan. In a search many trials share one, so `amend` resolves its `job_links` for each."""
    spec = RunSpec.from_record(str(directory), plan)
    return replace(spec, links=spec.links | plan.get("job_links", {}), hydra_files=plan["hydra_files"], in_sweep=True)


def status_of(job: RunSpec) -> str:
    return RunDir(job.directory).status()


def objective(job: RunSpec) -> float | None:
    """A finished job's final `monitor.metric`."""
    if status_of(job) != "finished":
        return None
    record = RunDir(job.directory).read()
    return record["metrics"].get(monitor["metric"]) if (monitor := record.get("monitor")) else None


def continued(job: RunSpec) -> RunSpec:
    """The spec to run now: a job that has started goes on from its own record, which has later overrides."""
    run = RunDir(job.directory)
    if not run.exists():
        return job
    record = run.read()
    spec = RunSpec.from_record(job.directory, record)
    return replace(spec, in_sweep=True, ranks=record.get("world_size"), pause_at=job.pause_at)
