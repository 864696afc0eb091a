"""The one writer of `run.json`: a method for each thing that happens to a run."""

from typing import Unpack

from runner.store.record import Code, Findings, Machine, Progress, Resume, RunRecord, Shape, Status
from runner.store.redaction import redact
from runner.store.run_dir import FORMAT, RunDir, timestamp


class Recorder:
    def __init__(self, run: RunDir) -> None:
        self.run = run

    def created(self, record: RunRecord) -> None:
        self.run.write(record)

    def started(
        self, settings: RunRecord, shape: Shape, machine: Machine, overrides: list[str], code: Code | None = None
    ) -> None:
        """A process is about to train. The first one's provenance stays; a resume adds its own."""
        record = self.run.read()
        is_first = "versions" not in record["provenance"]
        if code and is_first:
            record["code"] = code
        if overrides or not is_first:
            resume: Resume = {"time": timestamp(), "step": shape["step"], "overrides": overrides, **machine}
            if code:
                resume["code"] = code
            record["resumes"].append(resume)
        record["provenance"] = {**machine, **record["provenance"]}
        self.run.write(
            {**record, **settings, **shape, "format": FORMAT, "status": "running", "error": None, "ended": None}
        )

    def progressed(self, **progress: Unpack[Findings]) -> None:
        self.run.update(**progress)

    def ended(self, status: Status, error: str | None = None, **progress: Unpack[Progress]) -> None:
        self.run.update(**progress, status=status, error=error and redact(error), ended=timestamp())
