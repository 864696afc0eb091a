"""`sweep.share`: one job trains the steps that several have in common and pauses. The others begin as its copies."""

import logging
import os
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config.spec import RunSpec
from runner.store.record import RunRecord
from runner.store.run_dir import RunDir
from runner.store.sweep_record import SharedSteps
from runner.store.tags import TAGS_FILE
from runner.sweep.children import OUTPUT
from runner.sweep.directory import status_of
from runner.system.files import write_json, write_text

if TYPE_CHECKING:
    from runner.assembly.outline import Outline

log = logging.getLogger(__name__)
# Each job has its own of these.
_NOT_SHARED = {"run.json", ".lock", OUTPUT, "tensorboard", "wandb", "wandb_run_id", "mlflow_run_id", TAGS_FILE}


def plan_tree(found: "list[Outline | None]") -> list[SharedSteps]:
    """For each job, which other job trains its first steps, and how many. The longest jobs train the shared ones."""
    tree = [SharedSteps(total_steps=each.clock.total_steps if each else 0, parent=None, step=0) for each in found]
    known = {number: each for number, each in enumerate(found) if each}
    placed: list[int] = []
    for number in sorted(known, key=lambda number: -tree[number]["total_steps"]):
        for other in placed:  # On a tie take the first, which trains those steps itself.
            if (step := known[number].steps_in_common(known[other])) > tree[number]["step"]:
                tree[number] |= {"parent": other, "step": step}
        placed.append(number)
    return tree


def steps_saved(tree: list[SharedSteps]) -> str:
    total, saved = sum(place["total_steps"] for place in tree), sum(place["step"] for place in tree)
    if not saved:
        return (
            "No two jobs have the same first steps. To share steps, jobs may differ only in length, lr_policy, "
            "schedules and freezing."
        )
    advice = " A learning rate that depends on the length, such as a cosine, differs from the start. Try lr_policy=wsd."
    hint = advice if saved < total / 20 else ""
    return f"{total - saved:,} steps in place of {total:,}, which saves {saved:,}.{hint}"


class Sharing(Iterator[RunSpec]):
    """Yields the jobs that can run now. More may become ready each time that `ended` is called."""

    def __init__(self, jobs: list[RunSpec], tree: list[SharedSteps]) -> None:
        self.jobs, self.tree = jobs, tree
        self.numbers = {job.directory: number for number, job in enumerate(jobs)}
        unstarted = (number for number, job in enumerate(jobs) if _is_untouched(job))
        self.waiting = {number for number in unstarted if tree[number]["parent"] is not None}
        self.ready: deque[int] = deque()
        for number in [number for number in range(len(jobs)) if number not in self.waiting]:
            if status_of(jobs[number]) in ("finished", "unreadable"):
                self._release(number)
            else:
                self.ready.append(number)

    def __next__(self) -> RunSpec:
        if not self.ready:
            raise StopIteration
        number = self.ready.popleft()
        steps = [self.tree[child]["step"] for child in self._children(number)]
        return replace(self.jobs[number], pause_at=min(steps, default=None))

    def ended(self, job: RunSpec) -> None:
        number, status = self.numbers[job.directory], status_of(job)
        if status == "paused":
            step = RunDir(job.directory).read()["step"]
            for child in self._children(number):
                if self.tree[child]["step"] <= step:
                    self._begin(child, step)
            self.ready.appendleft(number)
        elif status not in ("interrupted", "not started"):
            self._release(number)

    def _children(self, number: int) -> list[int]:
        return sorted(child for child in self.waiting if self.tree[child]["parent"] == number)

    def _release(self, number: int) -> None:
        """Job `number` will not pause again, so the jobs that wait for it must train all of their steps."""
        for child in self._children(number):
            self._begin(child, None)

    def _begin(self, number: int, paused_at: int | None) -> None:
        place, job = self.tree[number], self.jobs[number]
        assert place["parent"] is not None
        parent, why = RunDir(self.jobs[place["parent"]].directory), None
        if paused_at != place["step"]:
            why = f"has not paused after {place['step']} steps"
        elif any(resume["overrides"] for resume in parent.read()["resumes"]):
            why = "has been resumed with overrides"
        elif parent.length_mark.exists() and place["total_steps"] != parent.read()["total_steps"]:
            why = "has code that reads the length from run.clock"
        if why:
            log.warning(f"sweep.share: job {number} trains all of its own steps, since job {place['parent']} {why}.")
        else:
            _copy(parent, job, place)
        self.waiting.remove(number)
        self.ready.append(number)


def _is_untouched(job: RunSpec) -> bool:
    """A job can be tagged before it starts."""
    return not os.path.exists(job.directory) or set(os.listdir(job.directory)) <= {TAGS_FILE}


def _copy(parent: RunDir, job: RunSpec, place: SharedSteps) -> None:
    """Make the job's directory as a copy of `parent`. It has a temporary name until it is complete."""
    target = Path(job.directory)
    temporary = RunDir(target.with_name(f".{target.name}.partial"))
    shutil.rmtree(temporary.path, ignore_errors=True)

    def copy(source: str, copied: str) -> None:
        if Path(source).is_relative_to(
            parent.checkpoints
        ):  # A checkpoint is never changed in place, so it can be linked.
            with suppress(OSError):
                return os.link(source, copied)
        shutil.copyfile(source, copied)

    top = str(parent.path)
    shutil.copytree(top, temporary.path, copy_function=copy, ignore=lambda at, _: _NOT_SHARED if at == top else ())
    before, own = parent.read(), job.to_record()
    record: RunRecord = {
        **before,
        **own,
        "provenance": before["provenance"] | own["provenance"],
        "resumes": [],
        "total_steps": place["total_steps"],
        "shared": {"job": os.path.relpath(parent.path, target), "step": place["step"]},
    }
    for name, text in job.stored_files().items():
        write_text(temporary.path / name, text)
    write_json(temporary.shared_record, record)
    temporary.write(record)
    with suppress(FileNotFoundError):
        (target / TAGS_FILE).rename(temporary.path / TAGS_FILE)
    temporary.path.rename(target)
