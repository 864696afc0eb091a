"""A thread that watches the one that trains: it ends a hung read, and shows `runner status` that the run moves."""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from runner.errors import RunError
from runner.loader.waiting import describe, read_in

_INTERRUPT = signal.SIGVTALRM  # which neither schedulers nor users' own timeouts send
_GRACE_SECONDS = 5


class Watchdog:
    """`moved` is called now and then while the thread works. `stuck` gets the story of a read that no signal ends."""

    def __init__(self, minutes: float, ranks: int, moved: Callable[[], None], stuck: Callable[[str], None]) -> None:
        self.minutes, self.moved, self.stuck = minutes, moved, stuck
        # The other ranks give up after the whole time, and they cannot name the sample.
        self.limit = minutes * 60 * (0.9 if ranks > 1 else 1)
        self.tick = min(self.limit / 40, 5)
        self._done = threading.Event()
        self._hung: tuple[FrameType, str] | None = None

    def __enter__(self) -> "Watchdog":
        self._watched = threading.get_ident()
        self._interrupts = threading.current_thread() is threading.main_thread()
        if self._interrupts:
            self._previous = signal.signal(_INTERRUPT, self._raise)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        if self._interrupts:
            signal.signal(_INTERRUPT, self._previous or signal.SIG_DFL)

    def _stack(self) -> list[FrameType]:
        return [frame for frame, _ in traceback.walk_stack(sys._current_frames()[self._watched])]

    def _thread_time(self) -> float:
        if sys.platform != "linux":
            return time.process_time() - time.thread_time()
        return time.clock_gettime(time.pthread_getcpuclockid(self._watched))

    def _watch(self) -> None:
        read, ticks = None, 0
        thread, process = self._thread_time(), time.process_time()
        while not self._done.wait(self.tick):
            before = thread, process
            thread, process = self._thread_time(), time.process_time()
            # Libraries' threads wake now and then even in a deadlock, so they count only when they are busy.
            if thread > before[0] or process - before[1] > 0.02 * self.tick + 0.002:
                self.moved()
            # Ticks and not the clock, so that time spent suspended does not count.
            now = read_in(self._stack())
            read, ticks = now, ticks + 1 if now is read else 0
            if read and ticks == round(self.limit / self.tick):
                self._end(read)

    def _end(self, read: FrameType) -> None:
        message = (
            f"{describe(read)}.\nNo batch came within launcher.timeout_minutes={self.minutes:g}. "
            "Mend that read, or raise the limit if it is only slow, and resume."
        )
        self._hung = read, message
        if self._interrupts:
            signal.pthread_kill(self._watched, _INTERRUPT)
        if not self._done.wait(_GRACE_SECONDS) and read in self._stack():
            self.stuck(message)

    def _raise(self, *_: object) -> None:
        if self._hung and self._hung[0] in self._stack():
            raise RunError(self._hung[1])
