"""The Python API: `runner.train`, `runner.resume`, `runner.load` and `runner.average`."""

import copy
import os
import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from runner.api.advice import python_advice
from runner.api.given import Data
from runner.api.guest import as_guest
from runner.api.result import Result
from runner.api.specs import check_code, check_given, new_spec, resumed_spec
from runner.config.names import builtin_value
from runner.config.python_objects import GivenCallbacks, by_key
from runner.config.resume import is_open_to_nodes
from runner.config.spec import CodeChoice, RunSpec
from runner.errors import ConfigError, Diverged, RunError
from runner.inference.load import Stored
from runner.launch.announce import how_to_resume
from runner.launch.repair import repair
from runner.launch.start import launch
from runner.mirror.client import code_at_hand, fetch, is_mirror
from runner.optim.own_groups import MakeOptimizer
from runner.protocols import Collate, Task
from runner.store.run_dir import RunDir, refuse_occupied, refuse_running
from runner.system.processes import EXIT_OUT_OF_TIME, under_torchrun

Directory = str | os.PathLike[str]


@python_advice()
def train(
    *overrides: str,
    model: nn.Module | None = None,
    train: Data | None = None,
    val: Data | dict[str, Data] | None = None,
    test: Data | None = None,
    task: Task | None = None,
    collate: Collate | None = None,
    callbacks: GivenCallbacks | None = None,
    directory: Directory | None = None,
    sampler: Iterable[int] | Iterable[Sequence[int]] | None = None,
    optimizer: MakeOptimizer | None = None,
    data: object | None = None,
    frozen: Mapping[str, nn.Module] | None = None,
) -> Result:
    """Train a new run. `overrides` are the command line's, and each object takes the place of its config node.

    `optimizer` is a function that makes the optimizer from the model. `data` is a LightningDataModule.
    `frozen` has teachers or references by name, for `run.frozen`.
    """
    objects = by_key(
        callbacks,
        model=model,
        train=train,
        val=val,
        test=test,
        task=task,
        collate=collate,
        sampler=sampler,
        optimizer=optimizer,
        data=data,
        frozen=frozen,
    )
    spec = new_spec(overrides, objects, directory)
    if not under_torchrun() and spec.settings.launcher.max_nodes == 1:
        if RunDir(spec.directory).exists():
            raise ConfigError(
                f"{spec.directory} already holds a run, which is never overwritten.\n"
                f"Choose another directory, or continue it: {how_to_resume(spec, Path(spec.directory))}"
            )
        refuse_occupied(Path(spec.directory), "directory")
    return _run(spec)


@python_advice()
def resume(
    directory: Directory,
    *overrides: str,
    model: nn.Module | None = None,
    train: Data | None = None,
    val: Data | dict[str, Data] | None = None,
    test: Data | None = None,
    task: Task | None = None,
    collate: Collate | None = None,
    callbacks: GivenCallbacks | None = None,
    code: CodeChoice | None = None,
    accept_data: bool = False,
    sampler: Iterable[int] | Iterable[Sequence[int]] | None = None,
    optimizer: MakeOptimizer | None = None,
    data: object | None = None,
    frozen: Mapping[str, nn.Module] | None = None,
) -> Result:
    """Finish a run in place, or extend it. It needs again the objects that it was given."""
    objects = by_key(
        callbacks,
        model=model,
        train=train,
        val=val,
        test=test,
        task=task,
        collate=collate,
        sampler=sampler,
        optimizer=optimizer,
        data=data,
        frozen=frozen,
    )
    if is_mirror(directory):
        directory, rest = fetch(os.fspath(directory), list(overrides))
        overrides = tuple(rest)
    run = RunDir(os.fspath(directory))
    if not is_open_to_nodes(run):
        if not under_torchrun():
            refuse_running(run.path)
        repair(run)
    check_code(code, objects)
    code = code or (None if objects else code_at_hand(run))
    if (spec := resumed_spec(run, overrides, objects)) is None:
        return Result(run.path, objects, code=code)
    return _run(replace(spec, code=code, accept_data=accept_data))


@python_advice()
def load(
    directory: Directory,
    best: bool = False,
    *,
    model: nn.Module | None = None,
    train: Data | None = None,
    val: Data | dict[str, Data] | None = None,
    test: Data | None = None,
    task: Task | None = None,
    collate: Collate | None = None,
    callbacks: GivenCallbacks | None = None,
    code: CodeChoice | None = None,
    optimizer: MakeOptimizer | None = None,
    data: object | None = None,
    frozen: Mapping[str, nn.Module] | None = None,
) -> Result:
    """Open a run, with its final weights or its `best` ones. Its model needs the `model` and `task` it was given."""
    objects = by_key(
        callbacks,
        model=model,
        train=train,
        val=val,
        test=test,
        task=task,
        collate=collate,
        optimizer=optimizer,
        data=data,
        frozen=frozen,
    )
    run = RunDir(os.fspath(directory))
    check_given(run.read()["config"], objects)
    check_code(code, objects)
    return Result(run.path, objects, best, code)


@python_advice()
def average(
    *runs: Directory,
    directory: Directory,
    last: int | None = None,
    best: bool = False,
    batches: int | None = None,
    model: nn.Module | None = None,
    train: Data | None = None,
    val: Data | dict[str, Data] | None = None,
    test: Data | None = None,
    task: Task | None = None,
    collate: Collate | None = None,
    code: CodeChoice | None = None,
    frozen: Mapping[str, nn.Module] | None = None,
) -> Result:
    """Make a finished run in `directory` with the mean weights of `runs`. It needs the objects that they were given."""
    from runner.inference.averaging.average import write_average

    objects = by_key(None, model=model, train=train, val=val, test=test, task=task, collate=collate, frozen=frozen)
    check_code(code, objects)
    for run in runs:
        check_given(RunDir(os.fspath(run)).read()["config"], objects)
    with as_guest(objects):
        stored = [Stored(os.fspath(run), best=best, objects=objects, code=code) for run in runs]
        made = write_average(stored, Path(directory), last, batches)
    return Result(made.path, objects, code=code)


def _run(spec: RunSpec) -> Result:
    with as_guest(spec.objects):
        outcome = launch(replace(spec, objects=_copied_if_rebuilt(spec)), guest=True)
    if outcome.code == 2:
        raise outcome.cause if isinstance(outcome.cause, ConfigError) else ConfigError(outcome.message)
    if outcome.code == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if outcome.code > 128:  # The script must not go on as if the run were done, nor ignore a scheduler.
        sys.exit(outcome.code)
    if outcome.code not in (0, EXIT_OUT_OF_TIME):  # A time limit is no error: the result's status shows it.
        if isinstance(outcome.cause, RunError):
            raise outcome.cause
        run = RunDir(outcome.directory or spec.directory)
        kind = Diverged if run.exists() and run.read()["status"] == "diverged" else RunError
        # In this process, Python shows the cause's own traceback above this one.
        cause = f"{type(outcome.cause).__name__}: {outcome.cause}" if outcome.cause else outcome.message
        notes = getattr(outcome.cause, "__notes__", ())
        raise kind("\n".join([f"The run in {run.path} failed. {cause}", *notes])) from outcome.cause
    return Result(Path(outcome.directory or spec.directory), spec.objects, code=spec.code)


def _copied_if_rebuilt(spec: RunSpec) -> Mapping[str, object]:
    """FSDP and synchronised batch norm change a model for good, so under torchrun they get a copy of the user's."""
    trainer, objects = spec.settings.trainer, spec.objects
    if not (under_torchrun() and (trainer.parallel == "fsdp" or trainer.sync_batch_norm) and "model" in objects):
        return objects
    if builtin_value(spec.config, "data.live"):  # The set and the callbacks that change it must stay together.
        return copy.deepcopy(dict(objects))
    return {**objects, **copy.deepcopy({key: value for key, value in objects.items() if not key.startswith("data.")})}
