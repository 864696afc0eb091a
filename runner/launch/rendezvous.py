"""Joining the process group that torchrun describes in the environment, and agreeing on one directory."""

import atexit
import ipaddress
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from runner.config.settings import Settings
from runner.errors import ConfigError, RunError, first_line
from runner.parallel.agreement import own_channel
from runner.parallel.group import Group
from runner.parallel.hardware import check_ranks, device_type, open_device
from runner.system.devices import backend
from runner.system.processes import under_torchrun

# A file that names the run's directory. It lies in the folder of torchrun's agent, so it outlasts a restart.
DIRECTORY_NOTE = "runner_directory"
# Otherwise torch's agent publishes rank 0's address in its first round only, and a later node waits for it in vain.
UNSHARED_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
CONNECTION_HINT = (
    "Ranks connect through gloo, beside nccl too, at the address of their host's name. If the other nodes cannot reach "
    "that, set GLOO_SOCKET_IFNAME (and NCCL_SOCKET_IFNAME) on each node to an interface that they can, such as eth0."
)


class NotConnected(RunError):
    """The ranks could not form their group."""


@dataclass
class _Process:
    """A user's script may make several runs, and may have a process group of its own."""

    runs: int = 0
    owns_group: bool = False


_process = _Process()


@contextmanager
def joined(settings: Settings) -> Iterator[Group]:
    kind = device_type(settings)
    size = int(os.environ["WORLD_SIZE"]) if under_torchrun() else 1
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if size > 1 else 1
    check_ranks(settings, local_size, size)
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if size > 1 else 0
    try:
        device = open_device(kind, local_rank)
    except ConfigError as error:
        if size == 1:
            raise
        raise RunError(str(error)) from error  # A refusal on one rank would leave the others waiting.
    if size == 1:
        yield Group(device=device)
        return
    _process.owns_group = not dist.is_initialized()
    if _process.owns_group:
        try:
            _connect(settings, kind, size, local_size)
        except (RuntimeError, TimeoutError) as error:
            message = f"rank {os.environ['RANK']} could not connect to the others: {first_line(error)}"
            raise NotConnected(f"{message}\n{CONNECTION_HINT}") from error
    elif "gloo" not in dist.get_backend():
        raise ConfigError(
            f'The process group that this script began has the backend "{dist.get_backend()}", and runner needs gloo '
            f'too. Give init_process_group "{backend(kind).collectives}", or leave the call out.'
        )
    rank = dist.get_rank()
    hosts = Group(rank, size).gather(socket.gethostname())
    with own_channel(timedelta(minutes=settings.launcher.timeout_minutes)):
        yield Group(rank, size, device, hosts.index(hosts[rank]) == rank, hosts.count(hosts[rank]))


def _connect(settings: Settings, kind: str, size: int, local_size: int) -> None:
    if local_size == size or is_loopback(os.environ["MASTER_ADDR"]):
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    timeout = timedelta(minutes=settings.launcher.timeout_minutes)
    store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    dist.init_process_group(
        backend(kind).collectives,
        store=dist.PrefixStore(_attempt(store, rank, size, timeout), store),
        rank=rank,
        world_size=size,
        timeout=timeout,
    )


def leave() -> None:
    """Destroys the process group. Call it only if all ranks end together: after a failure it could wait for ever."""
    if _process.owns_group and dist.is_initialized():
        dist.destroy_process_group()
        # Gloo's threads outlive that, and need the GIL to let go of their last tensors. One that asks for it once
        # Python has begun to shut down aborts the process, so give them their turn first.
        atexit.unregister(time.sleep)
        atexit.register(time.sleep, 0.5)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def agent_dir() -> Path | None:
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # <agent>/attempt_<n>/<rank>/error.json
    return Path(error_file).parents[2] if under_torchrun() and error_file and error_file != os.devnull else None


def agree_on_directory(own: str, group: Group) -> tuple[str, bool]:
    """The run's directory, and whether an earlier attempt of these ranks has claimed it.

    Each rank of an outside torchrun resolves `${now:}` for itself, and does so again after a restart.
    """
    _process.runs += under_torchrun()
    note = _note()
    views = group.gather((note.read_text() if note and note.exists() else None, own))
    earlier = next((noted for noted, _ in views if noted), None)
    return earlier or views[0][1], earlier is not None


def note_directory(directory: str) -> None:
    if (note := _note()) and os.environ.get("LOCAL_RANK") == "0":
        note.write_text(directory)


def _note() -> Path | None:
    agent = agent_dir()
    return agent / (DIRECTORY_NOTE + (f".{_process.runs}" if _process.runs > 1 else "")) if agent else None


def _attempt(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """A name that the ranks alive now share and no earlier attempt had.

    The agent's store outlives a restart, so without it ranks would read the addresses of dead ones, and
    the agents of different nodes do not agree on how many restarts there were.
    """
    token = f"runner/{secrets.token_hex(8)}"
    if rank:
        store.set(f"runner/hello/{rank}", token)
        attempt = store.get(token).decode()
        store.add(f"{attempt}/joined", 1)
        return attempt
    deadline = time.monotonic() + timeout.total_seconds()
    while store.add(f"{token}/joined", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError("Not all ranks joined within launcher.timeout_minutes.")
        for other in range(1, size):
            store.set(store.get(f"runner/hello/{other}").decode(), token)
        time.sleep(0.01)
    return token
