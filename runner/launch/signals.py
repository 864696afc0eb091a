"""Turning the stop signals into a request that is honoured between steps."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any

from runner.processes import STOP_SIGNALS


class StopSignals:
    """While entered, `number` is the first stop signal that has arrived, or 0.

    A second Ctrl-C exits at once, unless the process is `supervised`: then it may get each signal from both
    the terminal and its parent, and it is for the parent to be impatient. A `guest` is in a user's script or notebook,
    which it leaves as it was and never ends: there the second Ctrl-C is a KeyboardInterrupt.
    """

    def __init__(self, supervised: bool = False, guest: bool = False) -> None:
        self.supervised, self.guest = supervised, guest
        self.number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
            taken = [number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP)]
            self._previous = {number: signal.signal(number, self._handle) for number in taken}
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            # The parent may repeat a signal while this process is on its way out.
            signal.signal(number, signal.SIG_IGN if self.supervised and not self.guest else handler or signal.SIG_DFL)

    def _handle(self, number: int, _: Any) -> None:
        if not self.supervised:
            if self.number and number == signal.SIGINT:
                if self.guest:
                    raise KeyboardInterrupt
                os._exit(128 + number)
            with suppress(OSError):
                os.write(2, b"\nSaving after this step. Ctrl-C again exits without saving.\n")
        self.number = self.number or number
