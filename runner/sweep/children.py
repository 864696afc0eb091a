"""The sweep's child processes. The sweep imports torch once and never works with it, so they can be forks."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config.spec import RunSpec
from runner.errors import ComponentError, ConfigError
from runner.launch.signals import StopSignals
from runner.stats.console import logging_to_console
from runner.system.processes import allow_fork, die_with_parent, share_cores, start_method, stop_signals_held
from runner.system.progress import counted

if TYPE_CHECKING:
    from runner.assembly.outline import Outline

OUTPUT = "output.log"
# The first optimizer imports torch._dynamo, which takes as long as torch itself.
_WARM = (
    "torch._dynamo",
    "runner.launch.start",
    "runner.launch.torchrun",
    "runner.stats.tensorboard",
    "torch.utils.tensorboard",
)


def warm_up() -> None:
    if start_method() == "fork":
        for module in _WARM:
            import_module(module)


def start_job(spec: RunSpec, gpus: list[str] | None, jobs: int = 1) -> BaseProcess:
    """`jobs`: how many run at once."""
    with stop_signals_held():
        return _start(_job, spec, gpus, jobs)


def check_jobs(specs: list[RunSpec], labels: list[str], here: bool) -> str | None:
    """Raise for the first job whose config is bad, and return the jobs' `monitor.mode` if it is known.

    This imports users' code, so it has a process. `here`: the jobs will have this machine's files and devices.
    """
    warm_up()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = _start(_check, specs, here, sender)
    sender.close()
    index, message = None, None
    try:
        # No answer means that users' code ended the process: a failure for its job to report.
        with suppress(EOFError):
            for _ in counted(len(specs), "Checking the jobs' configs"):
                if answer := receiver.recv():  # None says that a job has passed.
                    break
            index, message = answer or receiver.recv()
    finally:
        process.kill()
        process.join()
    if index is not None:
        raise ConfigError(f"job {labels[index]}: {message}\nNo job was started.")
    return message


def outlines(specs: list[RunSpec]) -> "list[Outline | None]":
    """None for a job that cannot be built, which it will report itself. This too has a process."""
    warm_up()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = _start(_outline, specs, sender)
    sender.close()
    found: list[Outline | None] = []
    try:
        with suppress(EOFError):
            found.extend(receiver.recv() for _ in counted(len(specs), "Working out each job's steps"))
    finally:
        process.kill()
        process.join()
    return found + [None] * (len(specs) - len(found))


def _start(work: Callable[..., None], *arguments: Any) -> BaseProcess:
    context: Any = multiprocessing.get_context(start_method())
    process = context.Process(target=work, args=(os.getpid(), *arguments))
    process.start()
    return process


def _job(parent: int, spec: RunSpec, gpus: list[str] | None, jobs: int) -> None:
    die_with_parent(parent)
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


@contextmanager
def _silent(parent: int) -> Iterator[None]:
    die_with_parent(parent)
    with (
        open(os.devnull, "w") as nowhere,
        redirect_stdout(nowhere),
        redirect_stderr(nowhere),
        logging_to_console(quiet=True),
        StopSignals(supervised=True),
    ):
        yield


def _outline(parent: int, specs: list[RunSpec], answer: Connection) -> None:
    with _silent(parent):
        from runner.assembly.outline import outline

        for spec in specs:
            try:
                with spec.surroundings(dry=True):
                    found = outline(spec.config)
            except Exception:
                found = None
            answer.send(found)


def _check(parent: int, specs: list[RunSpec], here: bool, answer: Any) -> None:
    with _silent(parent):
        from runner.assembly.preflight import Preflight
        from runner.parallel.hardware import check_ranks

        preflight = Preflight()
        for index, spec in enumerate(specs):
            launcher = spec.settings.launcher
            try:
                with spec.surroundings(dry=True):
                    preflight(spec.config, build_too=here)
                if here:
                    nproc = launcher.nproc if isinstance(launcher.nproc, int) else 1
                    check_ranks(spec.settings, nproc, nproc * launcher.max_nodes)
            except Exception as error:
                # What users' code raises is its own job's failure, and the job will report it.
                if isinstance(error, ConfigError) and not isinstance(error, ComponentError):
                    answer.send((index, str(error)))
                    return
            answer.send(None)
    answer.send((None, preflight.mode))
