"""Starting this node's ranks with torchrun's agent, and seeing that none outlives it."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from torch.distributed import TCPStore
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from runner.config.spec import RunSpec
from runner.errors import ConfigError
from runner.launch.outcome import EXIT_BYSTANDER, EXIT_REPORTED, Outcome, record_end
from runner.launch.rank import run_rank
from runner.launch.rendezvous import DIRECTORY_NOTE, is_loopback
from runner.launch.signals import StopSignals
from runner.parallel.hardware import gpu_count
from runner.stats.console import Log, logging_to_console
from runner.store.run_dir import RunDir
from runner.system.processes import describe_exit, die_with_parent, start_method
from runner.system.streams import outlasting_reader

log = logging.getLogger(__name__)


def launch_ranks(spec: RunSpec, nproc: int, supervised: bool) -> Outcome:
    launcher = spec.settings.launcher
    with as_agent(supervised) as (scratch, stop, console), _rendezvous(spec) as rendezvous, watched(stop):
        config = LaunchConfig(
            min_nodes=launcher.min_nodes,
            max_nodes=launcher.max_nodes,
            nproc_per_node=nproc,
            run_id=str(launcher.rdzv_id),
            max_restarts=launcher.max_restarts,
            start_method=rank_start_method(),
            logs_specs=DefaultLogsSpecs(log_dir=str(scratch)),
            # The agent gives ranks only 30 s after a signal that it handles, so it gets none of ours.
            signals_to_handle="SIGQUIT",
            **rendezvous,
        )
        try:
            outcomes = elastic_launch(config, rank_main)(spec, os.getpid())
            return max(outcomes.values(), key=lambda outcome: outcome.code)
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            run = noted_run(scratch)
            message = failure_of(rank, failure.exitcode, run, console)
            code = 128 + stop.number if stop.number else 1
            return Outcome(code, message=message, directory=str(run.path) if run else None)
        except RendezvousError as error:
            message = f"launcher.rdzv_endpoint: the nodes did not meet at {launcher.rdzv_endpoint}. {error!r}"
            log.error(message)
            return Outcome(1, message=message)


@contextmanager
def as_agent(supervised: bool) -> Iterator[tuple[Path, StopSignals, Log]]:
    """Gives a scratch folder, the stop signals and the console. Torch's agent logs nothing, and leaves no handler."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.CRITICAL)
    quit_handler = signal.getsignal(signal.SIGQUIT)
    try:
        with (
            outlasting_reader(),
            tempfile.TemporaryDirectory(prefix="runner-") as scratch,
            StopSignals(supervised) as stop,
            logging_to_console() as console,
        ):
            yield Path(scratch), stop, console
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGQUIT, quit_handler)


def rank_start_method() -> str:
    # The agent asks CUDA for its devices, after which a fork cannot use them. Even on a CPU, torch's optimizers try.
    return "spawn" if gpu_count() else start_method()


def noted_run(scratch: Path) -> RunDir | None:
    """The directory that this agent's ranks have agreed on, if they came so far."""
    return next((RunDir(text) for note in scratch.glob(f"*/{DIRECTORY_NOTE}") if (text := note.read_text())), None)


def failure_of(rank: int, exit_code: int, run: RunDir | None, console: Log) -> str:
    """Why a rank has ended. It is reported here if the rank could not do that."""
    message = f"rank {rank} {describe_exit(exit_code)}."
    if exit_code != EXIT_REPORTED:
        log.error(message)
        if run:
            record_end(run, "failed", message)
            console.open_if_possible(run.log)
    elif run:
        with suppress(ConfigError):
            message = run.read()["error"] or message
    return message


def rank_main(spec: RunSpec, launcher: int, elastic: bool = False) -> Outcome:
    die_with_parent(launcher)
    outcome = run_rank(spec, supervised=True, exit_code=EXIT_REPORTED, elastic=elastic)
    if outcome.crashed:  # Only this makes the agent restart the group; a refusal or a stop must not.
        if spec.from_python and outcome.directory is None:  # There is no run.json to record it in.
            print(outcome.message, file=sys.stderr)
        sys.stdout.flush()
        os._exit(EXIT_BYSTANDER if outcome.code == EXIT_BYSTANDER else EXIT_REPORTED)
    return replace(outcome, cause=None)


@contextmanager
def _rendezvous(spec: RunSpec) -> Iterator[dict[str, Any]]:
    launcher = spec.settings.launcher
    if launcher.max_nodes > 1:
        assert launcher.rdzv_endpoint
        host = launcher.rdzv_endpoint.rpartition(":")[0]
        seconds = round(launcher.timeout_minutes * 60) or 1
        yield {
            "rdzv_backend": "c10d",
            "rdzv_endpoint": launcher.rdzv_endpoint,
            "rdzv_configs": {"join_timeout": seconds, "read_timeout": seconds},
            "local_addr": host if is_loopback(host) else None,
        }
        return
    # Left to itself the store listens on every interface. This one has a loopback socket, on a port that
    # is never released for another run to take. The agent's store shares that socket (`multi_tenant`).
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    yield {
        "rdzv_backend": "static",
        "rdzv_endpoint": f"127.0.0.1:{port}",
        "rdzv_configs": {"rank": 0},
        "local_addr": "127.0.0.1",
    }
    del store


@contextmanager
def watched(stop: StopSignals, may_exit: Callable[[], bool] | None = None) -> Iterator[None]:
    """Pass stop signals on to the ranks, and end them all as soon as one has failed.

    The agent would send them SIGTERM, which they take as a request to finish a step that they cannot finish.
    `may_exit` tells whether a stop finds no ranks to wait for, if that can be so after the first have started.
    """
    done = threading.Event()
    others = set(multiprocessing.active_children())

    def watch() -> None:
        told, had_ranks = 0.0, False
        ranks: list[BaseProcess] = []
        while not done.wait(0.05):
            ended = [rank for rank in ranks if wait([rank.sentinel], 0)]
            # The pause lets the agent see which one was first.
            if ended and not done.wait(0.5) and any(rank.exitcode for rank in ended):
                _send(ranks, signal.SIGKILL)
            # Not active_children(), which would reap them from under the agent.
            ranks = list(multiprocessing.process._children.copy() - others)  # type: ignore[attr-defined]
            had_ranks = had_ranks or bool(ranks)
            # Waiting for other nodes, with nothing to save.
            if stop.number and (may_exit() if may_exit else not had_ranks):
                os._exit(128 + stop.number)
            if stop.number and time.monotonic() - told > 1:  # Again and again, for a rank that was just starting.
                told = time.monotonic()
                _send(ranks, stop.number)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _send(ranks: list[BaseProcess], number: int) -> None:
    for rank in ranks:
        if rank.pid and not wait([rank.sentinel], 0):
            with suppress(ProcessLookupError):
                os.kill(rank.pid, number)
