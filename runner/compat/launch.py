"""Starting ranks and opening stored runs, from before both told more."""

from contextlib import AbstractContextManager

from runner.build.experiment import Subject
from runner.config.spec import RunSpec
from runner.distributed import Group
from runner.inference.load import Stored, opened, rebuilt
from runner.launch.torchrun import launch_ranks
from runner.record import RunRecord
from runner.run_dir import RunDir


def run_ranks(spec: RunSpec, nproc: int, supervised: bool) -> int:
    return launch_ranks(spec, nproc, supervised).code


def loaded(
    directory: str, overrides: list[str], best: bool, with_val: bool
) -> AbstractContextManager[tuple[Subject, Group]]:
    return opened(Stored(directory, overrides, best), ("val",) if with_val else ())


def restored(
    run: RunDir, spec: RunSpec, record: RunRecord, best: bool, with_val: bool
) -> AbstractContextManager[Subject]:
    return rebuilt(run, spec, record, best, ("val",) if with_val else (), Group())
