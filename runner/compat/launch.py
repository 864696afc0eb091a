"""Starting ranks and opening stored runs, from before both told more."""

from contextlib import AbstractContextManager

from runner.assembly.experiment import Components
from runner.config.spec import RunSpec
from runner.inference.load import Stored, opened, rebuilt
from runner.launch.torchrun import launch_ranks
from runner.parallel.group import Group
from runner.store.record import RunRecord
from runner.store.run_dir import RunDir


def run_ranks(spec: RunSpec, nproc: int, supervised: bool) -> int:
    return launch_ranks(spec, nproc, supervised).code


def loaded(
    directory: str, overrides: list[str], best: bool, with_val: bool
) -> AbstractContextManager[tuple[Components, Group]]:
    return opened(Stored(directory, overrides, best), ("val",) if with_val else ())


def restored(
    run: RunDir, spec: RunSpec, record: RunRecord, best: bool, with_val: bool
) -> AbstractContextManager[Components]:
    return rebuilt(run, spec, record, best, ("val",) if with_val else (), Group())
