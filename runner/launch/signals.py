"""Turning the stop signals into a request that is honoured between steps."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from runner.system.processes import STOP_SIGNALS


class StopSignals:
    """While entered, `number` is the first stop signal that has arrived, or 0.

    A second Ctrl-C exits at once, unless the process is `supervised`: then it may get each signal from both
    the terminal and its parent, and it is for the parent to be impatient. A `guest` is in a user's script or notebook,
    which it leaves as it was and never ends: there the second Ctrl-C is a KeyboardInterrupt.

    One that is entered inside another shares its `arrived`, so no signal is lost between the two.
    """

    def __init__(self, supervised: bool = False, guest: bool = False) -> None:
        self.supervised, self.guest = supervised, guest
        self.arrived: list[int] = []
        self._previous: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    @property
    def number(self) -> int:
        return self.arrived[0] if self.arrived else 0

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            if isinstance(outer := getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopSignals):
                self.arrived = outer.arrived
            self._previous = {
                number: signal.signal(number, self._handle) for number in filter(self._takes, STOP_SIGNALS)
            }
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            # The parent may repeat a signal while this process is on its way out.
            signal.signal(number, signal.SIG_IGN if self.supervised and not self.guest else handler or signal.SIG_DFL)

    def _takes(self, number: int) -> bool:
        if number == signal.SIGHUP:
            return signal.getsignal(number) is not signal.SIG_IGN  # nohup has it ignored.
        if number == signal.SIGUSR2 and self.guest:
            return signal.getsignal(number) is signal.SIG_DFL  # A script under submitit requeues by its handler.
        return True

    def _handle(self, number: int, _: FrameType | None) -> None:
        if not self.supervised:
            if self.number and number == signal.SIGINT:
                if self.guest:
                    raise KeyboardInterrupt
                os._exit(128 + number)
            with suppress(OSError):
                os.write(2, b"\nSaving after this step. Ctrl-C again exits without saving.\n")
        if number not in self.arrived:
            self.arrived.append(number)
