"""One node's place in an elastic rendezvous: torch's handler, on a store that may be lost and come back."""

import logging
import socket
import time
from contextlib import suppress
from datetime import timedelta

from torch.distributed import DistError, PrefixStore, TCPStore
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousTimeoutError, dynamic_rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from runner.config.settings import LauncherSettings
from runner.launch.rendezvous import is_loopback

log = logging.getLogger(__name__)
STORE_ERRORS = (RendezvousError, DistError)
# How long a round that has its fewest nodes waits for more. A later node costs only a save and a restart.
_LAST_CALL = timedelta(seconds=3)
_ANSWER = timedelta(seconds=60)
_LINGER_SECONDS = 3  # Nodes read the state once a second, from a copy that may be a second old.


class ElasticRendezvous:
    """Torch's handler tells neither who is in a round nor how to leave without closing it, hence its private names."""

    def __init__(self, launcher: LauncherSettings) -> None:
        host, _, port = str(launcher.rdzv_endpoint).rpartition(":")
        wait = timedelta(minutes=launcher.timeout_minutes)
        self._store, self.is_host = _reach(host.strip("[]"), int(port), wait.total_seconds())
        self.board = PrefixStore(f"runner.{launcher.rdzv_id}", self._store)  # for values that outlast a round
        self.handler = dynamic_rendezvous.DynamicRendezvousHandler.from_backend(
            str(launcher.rdzv_id),
            self._store,
            C10dRendezvousBackend(self._store, str(launcher.rdzv_id)),
            launcher.min_nodes,
            launcher.max_nodes,
            local_addr=host.strip("[]") if is_loopback(host) else None,
            timeout=dynamic_rendezvous.RendezvousTimeout(join=wait, last_call=_LAST_CALL),
        )

    def members(self) -> frozenset[str]:
        """The nodes of this round, as last read. One drops out when it leaves, or after 15 s without a heartbeat."""
        with self.handler._heartbeat_lock:
            state = self.handler._state_holder.state
            return frozenset(map(str, state.participants if self.handler._this_node in state.participants else ()))

    def read(self, key: str) -> str | None:
        return self.board.get(key).decode() if self.board.check([key]) else None

    def leave(self) -> None:
        """Let the others meet again at once, without this node."""
        self.handler._stop_heartbeats()
        with suppress(*STORE_ERRORS):
            self.handler._op_executor.run(dynamic_rendezvous._RendezvousExitOp(), time.monotonic() + 5)

    def close(self, informed: frozenset[str] = frozenset()) -> None:
        """End the rendezvous for all. Its host stays until those that are not `informed` have seen that."""
        self.handler.shutdown()
        others = set(map(str, self.handler._state_holder.state.last_heartbeats)) - {str(self.handler._this_node)}
        if self.is_host and others - informed:
            time.sleep(_LINGER_SECONDS)


def _reach(host: str, port: int, seconds: float) -> tuple[TCPStore, bool]:
    """Connects to the store. The first process on `host` serves it, and the second result says whether this is it."""
    deadline, told = time.monotonic() + seconds, False
    while True:
        with suppress(OSError):
            descriptor = _listen(host, port).detach()
            options = {"wait_for_workers": False, "master_listen_fd": descriptor}
            return TCPStore(host, port, is_master=True, timeout=_ANSWER, **options), True  # type: ignore[arg-type]
        try:
            # Torch's own retries grow to a minute apart, in which the host would begin a run of its own.
            socket.create_connection((host, port), timeout=5).close()
            return TCPStore(host, port, timeout=_ANSWER), False
        except (OSError, DistError) as error:
            if time.monotonic() > deadline:
                raise RendezvousTimeoutError(f"Nothing answered there: {error}.") from error
        if not told:
            log.info(f"Waiting for the node at {host}:{port}, which holds the rendezvous.")
        told = True
        time.sleep(0.25)


def _listen(host: str, port: int) -> socket.socket:
    """Raises unless `host` is this machine and the port is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if is_loopback(host):
        return socket.create_server((host, port), family=family)
    with socket.socket(family) as probe:
        probe.bind((host, 0))
    # On every interface, because a machine's own name may be a loopback address to it.
    both = socket.has_dualstack_ipv6()
    return socket.create_server(("", port), family=socket.AF_INET6 if both else family, dualstack_ipv6=both)
