"""What our child processes have in common: how they start, which signals they take and how they end."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# SIGUSR2 is submitit's notice, which SLURM sends to every process of a job.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
EXIT_OUT_OF_TIME = 75  # of a run that `trainer.max_minutes` or `trainer.stop_at` has stopped
_PR_SET_PDEATHSIG = 1
_JOBS = "RUNNER_PARALLEL_JOBS"  # In the environment, so that it reaches a job's ranks however they start.
_fork_is_safe = False


def allow_fork() -> None:
    """Declare that this process has done no work in torch, whose thread pools do not survive a fork."""
    global _fork_is_safe
    _fork_is_safe = sys.platform == "linux"


def start_method() -> str:
    return "fork" if _fork_is_safe else "spawn"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def own_cores() -> int:
    """This rank's share of the cores, beside its host's other ranks and a sweep's other jobs."""
    return max(1, cores() // (int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * int(os.environ.get(_JOBS, 1))))


def share_cores(jobs: int) -> None:
    """Declare this process one of `jobs` that run at once. It limits only threads that cannot change results."""
    os.environ[_JOBS] = str(jobs)
    if jobs == 1:
        return
    os.environ.setdefault("RAYON_NUM_THREADS", str(own_cores()))  # of Hugging Face's tokenizers
    compilers = os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(32, own_cores())))
    if inductor := sys.modules.get("torch._inductor.config"):  # It read the variable when the sweep imported it.
        inductor.compile_threads = int(compilers)  # type: ignore[attr-defined]


def die_with_parent(parent: int) -> None:
    """Have Linux kill this process when its parent dies, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        try:
            os.kill(parent, 0)  # It may have died before the call above.
        except ProcessLookupError:
            os._exit(1)


def ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Delay the stop signals. A child started inside keeps them held until it has its own handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_resource_tracker() -> None:
    """Start the helper of spawned processes with the stop signals held, or one sent to the whole job kills it."""
    from multiprocessing import resource_tracker

    with stop_signals_held():
        resource_tracker.ensure_running()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    hint = " (the system does that when memory runs out)" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


def under_torchrun() -> bool:
    """Whether this process is a rank that torchrun's agent has started."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"))
