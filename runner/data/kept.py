"""Data that one process of a sweep has read, kept by the sweep for the jobs that it forks afterwards.

A fork's memory is its own, so what a job does to the data reaches no other job.
"""

import os
import pickle
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from runner.data.cache import stamp

T = TypeVar("T")
_values: dict[Hashable, tuple[object, object]] = {}  # each with the stamps of its files
_own: "Handover | None" = None


def kept(key: Hashable, files: Iterable[Path], read: Callable[[], T]) -> T:
    """What `read` makes of `files`. The sweep unpickles it, so it must hold no tensor and no object of the user's."""
    if _own is None or not (stamps := list(map(stamp, files))):
        return read()
    before, value = _values.pop(key, (None, None))  # Two datasets of one job must not share their memory.
    if before != stamps:
        value = read()
        _own.send(key, stamps, value)
    if _own.only_checks:
        _values[key] = stamps, value
    return cast(T, value)


class Handover:
    """A file in memory, through which one fork passes what it reads to the sweep. The sweep makes it before forking."""

    def __init__(self, only_checks: bool) -> None:
        """`only_checks`: the fork trains nothing, so it may use the same data for one job after another."""
        self.only_checks = only_checks
        self._file = os.memfd_create("runner-data")
        self._sender: int | None = None

    def open(self) -> None:
        """Called in the fork."""
        global _own
        _own, self._sender = self, os.getpid()

    def send(self, key: Hashable, stamps: object, value: object) -> None:
        if os.getpid() == self._sender:  # A job's ranks would all write at once.
            with suppress(OSError), open(self._file, "wb", closefd=False) as file:  # Others can read it themselves.
                pickle.dump((key, stamps, value), file, protocol=5)

    def receive(self) -> None:
        """Called in the sweep once the fork has ended, which may have been in the middle of a value."""
        with open(self._file, "rb") as file, suppress(EOFError, pickle.UnpicklingError):
            file.seek(0)
            while True:
                key, stamps, value = pickle.load(file)
                _values[key] = stamps, value
