"""Reading a sweep's directory: `sweep.json`, and the config of every job as it was when the job was planned."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast
from urllib.parse import quote

from runner.store.run_dir import SWEEP_FILE, read_record


class SearchRecord(TypedDict):
    n_trials: int
    sampler: Literal["tpe", "random"]
    seed: int
    mode: Literal["min", "max"]
    fixed: list[str]  # the overrides that all trials share
    space: dict[str, dict[str, Any]]  # for each searched key, its choices or its range
    groups: list[str]  # the searched keys that are config groups
    bases: dict[str, dict[str, Any]]  # a planned job for each mix of those groups' options
    repeats: NotRequired[list[list[str]]]  # the overrides of each of a trial's jobs
    prune_factor: NotRequired[float | None]  # where its trials are scored at the first rung


class Judgement(TypedDict):
    """What `sweep.prune` decided at a rung. A setting is named by the number of its first job."""

    rung: int
    scores: dict[str, float | None]
    survivors: list[str]


class SharedSteps(TypedDict):
    """A job's place in the tree of `sweep.share`."""

    total_steps: int
    parent: int | None  # the job that trains its first steps
    step: int  # how many


class SweepRecord(TypedDict):
    """The content of `sweep.json`."""

    format: int
    started: str
    jobs: list[str]  # their directories, relative to the sweep's
    sweep: dict[str, Any]  # the `sweep` node of the config
    search: NotRequired[SearchRecord]
    judgements: NotRequired[list[Judgement]]
    tree: NotRequired[list[SharedSteps]]


class StoredSweep:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.record_file = self.path / SWEEP_FILE
        self.plans = self.path / ".jobs"

    def exists(self) -> bool:
        return self.record_file.exists()

    def read(self) -> SweepRecord:
        return cast(SweepRecord, read_record(self.record_file))

    def plan_file(self, number: int) -> Path:
        return self.plans / f"{number}.json"

    def plan(self, number: int) -> dict[str, Any]:
        return read_record(self.plan_file(number))

    def mark_begun(self, job: Path) -> None:
        """The mark outlasts the job's directory, and so tells a deleted job from one that has not started."""
        with suppress(OSError):
            self._begun_mark(os.path.relpath(job, self.path)).touch()

    def is_deleted(self, name: str) -> bool:
        # A job writes its run.json before its mark, so one that is just beginning never seems deleted.
        return os.path.exists(self._begun_mark(name)) and not os.path.exists(self.path / name / "run.json")

    def _begun_mark(self, name: str) -> Path:
        return self.plans / f"{quote(name, safe='')}.begun"

    def unstarted(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The directory and the plan of each job that has no run.json yet."""
        for number, name in enumerate(self.read()["jobs"]):
            if not os.path.exists(os.path.join(self.path, name, "run.json")):
                yield name, self.plan(number)
