"""A thread that watches the training thread: it ends a read that hangs, and tells whether the run still moves."""

import bdb
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from runner.errors import RunError
from runner.loader.waiting import Wait, waits

_INTERRUPT = signal.SIGVTALRM  # Neither schedulers nor users' own timeouts send this one.
_WRITE_STACKS = signal.SIGURG  # A process that has no handler for it ignores it.
_GRACE_SECONDS = 5
_QUIET_SECONDS = 60
_STACK_POLLS = 20  # how often to look for a process's stacks, in one second


class Watchdog:
    """Calls `moved` now and then while the thread works, and `stuck` with a message if a read cannot be interrupted.

    `quiet` gets the stacks of all threads, those of forked loader workers too, once the process has long been idle.
    """

    def __init__(
        self,
        minutes: float,
        ranks: int,
        moved: Callable[[], None],
        stuck: Callable[[str], None],
        quiet: Callable[[str], None] | None = None,
    ) -> None:
        self.minutes, self.moved, self.stuck, self.quiet = minutes, moved, stuck, quiet
        # Act before the other ranks time out, since they cannot name the sample.
        self.limit = minutes * 60 * (0.9 if ranks > 1 else 1)
        self.tick = min(self.limit / 40, 5)
        self._done = threading.Event()
        self._hung: Wait | None = None

    def __enter__(self) -> "Watchdog":
        self._watched, self._undo = threading.get_ident(), ExitStack()
        self._interrupts = threading.current_thread() is threading.main_thread()
        if self._interrupts:
            self._undo.callback(signal.signal, _INTERRUPT, signal.signal(_INTERRUPT, self._raise) or signal.SIG_DFL)
        # Forked workers inherit this handler, which works even in a process that is deadlocked.
        self._stacks = self._undo.enter_context(tempfile.TemporaryFile(buffering=0))
        faulthandler.register(_WRITE_STACKS, self._stacks)
        self._undo.callback(faulthandler.unregister, _WRITE_STACKS)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._undo.close()

    def _thread_time(self) -> float:
        if sys.platform != "linux":
            return time.process_time() - time.thread_time()
        return time.clock_gettime(time.pthread_getcpuclockid(self._watched))

    def _watch(self) -> None:
        """Counts ticks instead of reading the clock, so that time spent suspended does not count."""
        wait, waited, idle, most_idle = None, 0, 0, round(min(_QUIET_SECONDS, self.limit / 2) / self.tick)
        thread, process = self._thread_time(), time.process_time()
        while not self._done.wait(self.tick):
            thread_before, process_before, wait_before = thread, process, wait
            thread, process, wait = self._thread_time(), time.process_time(), waits.get(self._watched)
            # Libraries' threads wake now and then even in a deadlock, so a little CPU time is not work.
            busy = process - process_before > 0.02 * self.tick + 0.002
            if busy or thread > thread_before:
                self.moved()
            waited = waited + 1 if wait is wait_before else 0
            idle = idle + 1 if waited and not busy else 0
            if idle == most_idle and self.quiet:
                self.quiet(f"idle for {idle * self.tick:.0f} s. Its threads are here:\n{self._all_stacks()}")
                # Once for each silence, and ever more rarely, so that a run that often waits does not fill its log.
                idle = most_idle = 2 * most_idle
            if wait and waited == round(self.limit / self.tick):
                self._end(wait)

    def _all_stacks(self) -> str:
        """All processes share the file's offset, so they write in turn, and reading leaves the offset alone."""
        start = self._stacks.tell()
        self._stacks.write(f"Process {os.getpid()}:\n".encode())
        faulthandler.dump_traceback(self._stacks)
        for process in multiprocessing.active_children():
            self._stacks.write(f"Process {process.pid}:\n".encode())
            with suppress(OSError):
                self._await_stacks(process.pid or os.getpid())
        return os.pread(self._stacks.fileno(), self._stacks.tell() - start, start).decode(errors="replace")

    def _await_stacks(self, pid: int) -> None:
        """Until the process has stopped writing. One that was not forked from this one writes nothing."""
        start = size = self._stacks.tell()
        os.kill(pid, _WRITE_STACKS)
        for _ in range(_STACK_POLLS):
            if self._done.wait(0.05) or start < size == self._stacks.tell():
                return
            size = self._stacks.tell()

    def _end(self, wait: Wait) -> None:
        self._hung = wait
        self._message = (
            f"{wait.describe()}.\n"
            f"No batch came within launcher.timeout_minutes={self.minutes:g}. Fix that read, or raise the limit if it "
            "is only slow, and resume."
        )
        if self._interrupts:
            signal.pthread_kill(self._watched, _INTERRUPT)
        if not self._done.wait(_GRACE_SECONDS) and waits.get(self._watched) is self._hung is wait:
            self.stuck(self._message)

    def _raise(self, *_: object) -> None:
        if _in_debugger():
            self._hung = None
        elif self._hung and waits.get(self._watched) is self._hung:
            raise RunError(self._message)


def _in_debugger() -> bool:
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID):
        return True
    return isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb)
