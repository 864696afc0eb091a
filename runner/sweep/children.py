"""The sweep's child processes. The sweep imports torch once and never works with it, so they can be forks."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, redirect_stderr, redirect_stdout, suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from runner.config.composition.hydra_state import job_config
from runner.config.spec import RunSpec
from runner.data.kept import Handover
from runner.errors import ComponentError, ConfigError
from runner.launch.signals import StopSignals
from runner.mirror.client import refuse_typed_secrets
from runner.stats.console import logging_to_console
from runner.store.provenance.importer import own_modules
from runner.system.processes import allow_fork, die_with_parent, share_cores, start_method, stop_signals_held
from runner.system.progress import counted

if TYPE_CHECKING:
    from runner.assembly.outline import Outline

T = TypeVar("T")
OUTPUT = "output.log"
# The first optimizer imports torch._dynamo, which takes as long as torch itself.
_LIBRARY_MODULES = ("torch._dynamo", "torch.utils.tensorboard", "torch.utils.serialization", "numpy.ma")
_OWN_MODULES = (
    "runner.launch.start",
    "runner.launch.torchrun",
    "runner.stats.tensorboard",
    "runner.loader.choose",
    "runner.checkpoint.attributes.changes",
    "runner.optim.lr_policy",
    "runner.tasks.classification",
)
_handovers: dict[BaseProcess, Handover] = {}


def warm_up(like: Sequence[RunSpec] = ()) -> None:
    """Do now what jobs `like` these all need, so that the forks do not each do it. None of it runs users' code."""
    if start_method() == "fork":
        for module in (*_OWN_MODULES, *_LIBRARY_MODULES):
            import_module(module)
        from torch import nn, optim

        from runner.introspection.state.ownership import is_users_attribute

        # These calls only fill caches.
        own_modules()
        for kind in (nn.Linear, nn.Sequential, optim.SGD, optim.AdamW):
            is_users_attribute(kind, "", None)
        for spec in like[:1]:
            with suppress(ConfigError):  # The job reports it.
                job_config(spec)


def start_job(spec: RunSpec, gpus: list[str] | None, jobs: int = 1) -> BaseProcess:
    """Run the job in a new process, which shares the cores as one of `jobs` that run at once."""
    with stop_signals_held():
        return _start(partial(_job, spec, gpus, jobs), only_checks=False)


def check_jobs(specs: list[RunSpec], labels: list[str], here: bool) -> str | None:
    """Raise for the first job whose config is bad, and return the jobs' `monitor.mode` if it is known.

    `here` says that the jobs will run on this machine, so that its files and devices can be checked too.
    """
    modes: list[str | None] = []
    with closing(_answers(partial(_check, here=here), specs, "Checking the jobs' configs")) as answers:
        for error, mode in answers:
            if error is not None:
                raise ConfigError(f"job {labels[len(modes)]}: {error}\nNo job was started.")
            modes.append(mode)
    return modes[-1] if specs and len(modes) == len(specs) else None


def outlines(specs: list[RunSpec]) -> "list[Outline | None]":
    """Each job's outline. None for a job that cannot be built, which it will report itself when it runs."""
    found = list(_answers(_outline, specs, "Working out each job's steps"))
    return found + [None] * (len(specs) - len(found))


def _answers(
    work: Callable[[list[RunSpec]], Iterator[T]], specs: list[RunSpec], title: str
) -> Generator[T, None, None]:
    """Run `work`, which imports users' code, in a child process, and yield its answer for each job.

    The answers end early if that code ends the process. The job at fault reports that when it runs.
    """
    warm_up(specs)
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = _start(partial(_answer, work, specs, sender), only_checks=True)
    sender.close()
    try:
        with suppress(EOFError):
            for _ in counted(len(specs), title):
                yield receiver.recv()
    finally:
        process.kill()
        process.join()


def _start(work: Callable[[], None], only_checks: bool) -> BaseProcess:
    for ended in [process for process in _handovers if process.exitcode is not None]:
        _handovers.pop(ended).receive()
    handover = Handover(only_checks) if start_method() == "fork" and hasattr(os, "memfd_create") else None
    context: Any = multiprocessing.get_context(start_method())
    process = context.Process(target=_child, args=(os.getpid(), handover, work))
    process.start()
    if handover:
        _handovers[process] = handover
    return process


def _child(parent: int, handover: Handover | None, work: Callable[[], None]) -> None:
    die_with_parent(parent)
    gc.freeze()  # A collection would write to the sweep's objects, and so copy the memory that they are in.
    if handover:
        handover.open()
    work()


def _job(spec: RunSpec, gpus: list[str] | None, jobs: int) -> None:
    allow_fork()
    share_cores(jobs)
    if gpus is not None:
        from runner.system.cuda import show_only

        show_only(gpus)
    Path(spec.directory).mkdir(parents=True, exist_ok=True)
    output = Path(spec.directory, OUTPUT).open("a", encoding="utf-8", buffering=1)  # noqa: SIM115
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.stdout = sys.stderr = output
    from runner.launch.start import start

    try:
        sys.exit(start(spec, supervised=True))
    except ConfigError as error:
        print(error)
        sys.exit(2)


def _answer(work: Callable[..., Iterator[object]], specs: list[RunSpec], sender: Connection) -> None:
    with (
        open(os.devnull, "w") as nowhere,
        redirect_stdout(nowhere),
        redirect_stderr(nowhere),
        logging_to_console(quiet=True),
        StopSignals(supervised=True),
    ):
        for answer in work(specs):
            sender.send(answer)


def _outline(specs: list[RunSpec]) -> "Iterator[Outline | None]":
    from runner.assembly.lightning.adopt import adopted
    from runner.assembly.outline import outline

    for spec in specs:
        found = None
        with suppress(Exception), spec.surroundings(dry=True):
            found = outline(adopted(spec).config)
        yield found


def _check(specs: list[RunSpec], here: bool) -> Iterator[tuple[str | None, str | None]]:
    """For each job, what is wrong with its config if anything, and `monitor.mode` as far as it is known."""
    from runner.assembly.lightning.adopt import adopted
    from runner.assembly.preflight import Preflight
    from runner.parallel.hardware import check_ranks

    preflight = Preflight()
    for spec in specs:
        launcher = spec.settings.launcher
        try:
            refuse_typed_secrets(spec)
            with spec.surroundings(dry=True):
                preflight(adopted(spec, with_data=False).config, build_too=here)
            if here:
                nproc = launcher.nproc if isinstance(launcher.nproc, int) else 1
                check_ranks(spec.settings, nproc, nproc * launcher.max_nodes)
        except Exception as error:
            # What users' code raises is its own job's failure, and the job will report it.
            if isinstance(error, ConfigError) and not isinstance(error, ComponentError):
                yield str(error), None
                return
        yield None, preflight.mode
