"""Keeps a closed terminal or pipe from ending the run."""

import errno
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TextIO


@contextmanager
def outlasting_reader(pipes: bool = True) -> Iterator[None]:
    """Inside, what anyone prints to a closed terminal, or to a closed pipe, is dropped and raises nothing."""
    codes = (errno.EIO, errno.EPIPE) if pipes else (errno.EIO,)
    with ExitStack() as stack:
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            # Beneath the stream, not in its place: rich, loggers and users' modules hold on to the stream itself.
            raw = getattr(stream.buffer, "raw", stream.buffer)
            if isinstance(raw, io.FileIO):
                stack.callback(_restore, stream, raw, vars(raw).get("write"))
                vars(raw)["write"] = partial(_write, raw.write, raw, codes)
        yield


def discard(descriptor: int) -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, descriptor)
    os.close(nowhere)


def _write(write: Callable[[bytes], int], raw: io.FileIO, codes: tuple[int, ...], data: bytes) -> int:
    try:
        return write(data)
    except OSError as error:
        gone = os.fstat(raw.fileno())
        if error.errno not in codes or stat.S_ISREG(gone.st_mode):
            raise
        for descriptor in (1, 2):  # Both, for the sake of C libraries and of programs started from here on.
            with suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), gone):
                    discard(descriptor)
        return len(data)


def _restore(stream: TextIO, raw: io.FileIO, before: object) -> None:
    with suppress(OSError, ValueError):
        stream.flush()  # Left to the interpreter, a flush that fails makes the exit code 120.
    del vars(raw)["write"]
    if before:
        vars(raw)["write"] = before
