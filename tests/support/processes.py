"""The command as a real process, forked from a server that has imported torch once."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import stand_in

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.warm"])


def preload(modules):
    """Have the server import these as well. Call it before the first command."""
    _CONTEXT.set_forkserver_preload([*sorted(modules), "tests.support.warm"])


def _child(arguments, directory, output, file_limit, devices, env):
    import resource

    from runner.cli import entry

    os.setsid()
    os.chdir(directory)
    os.environ[stand_in.COUNT] = str(devices)  # The server has the environment of the test that started it.
    os.environ.update(env)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    sys.argv = ["runner", *arguments]
    entry()


class Command:
    def __init__(self, *arguments, file_limit=None, env=()):
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = _CONTEXT.Process(
            target=_child,
            args=(list(map(str, arguments)), os.getcwd(), self._output.name, file_limit, stand_in.count(), env),
        )
        self.process.start()

    @property
    def output(self):
        return Path(self._output.name).read_text()

    def wait(self, expect=None, timeout=120):
        self.process.join(timeout)
        assert self.process.exitcode is not None, f"still running:\n{self.output}"
        assert expect is None or self.process.exitcode == expect, self.output
        return self.process.exitcode

    def until(self, condition):
        def holds():  # perhaps only for a moment
            was_alive, is_true = self.process.is_alive(), condition()
            assert is_true or was_alive, self.output
            return is_true

        wait_for(holds)

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def signal(self, number, group=False):
        (os.killpg if group else os.kill)(self.process.pid, number)

    def end(self):
        if self.process.is_alive():
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL, group=True)
        self.process.join()


def wait_for(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def alive(pids):
    found = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def pids_of(directory):
    path = Path(directory, "pids")
    return list(map(int, path.read_text().split())) if path.exists() else []
