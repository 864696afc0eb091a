"""Saying how far a long wait before the first step has got."""

import logging
import time
from collections.abc import Iterator

log = logging.getLogger(__name__)
_FIRST_SECONDS, _EVERY_SECONDS = 2, 10


def counted(total: int, what: str) -> Iterator[int]:
    """`range(total)`. Once that takes long, the log gets a line now and then."""
    began, ticker = time.monotonic(), Ticker()
    for index in range(total):
        if (now := time.monotonic()) > ticker.due and index:
            ticker.say(f"{what}: {index:,} of {total:,}, about {(now - began) / index * (total - index):.0f} s left.")
        yield index


class Ticker:
    """For a wait of unknown length."""

    def __init__(self) -> None:
        self.due = time.monotonic() + _FIRST_SECONDS

    def say(self, line: str) -> None:
        """Log it, unless the wait is still short or a line has just been logged."""
        if (now := time.monotonic()) > self.due:
            log.info(line)
            self.due = now + _EVERY_SECONDS
