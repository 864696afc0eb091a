"""The records of TensorBoard's event files. Its own reader is slow: it checksums every byte in Python."""

import struct
from collections.abc import Iterator
from pathlib import Path

_HEADER, _FOOTER = 12, 4  # bytes around each event: its length and two checksums


def read_records(path: Path) -> Iterator[tuple[bytes, bytes]]:
    """Each whole record, and the serialised event in it. It ends at one that is cut short."""
    left = path.stat().st_size
    with path.open("rb") as file:
        while len(header := file.read(_HEADER)) == _HEADER:
            (size,) = struct.unpack_from("<Q", header)
            if (left := left - _HEADER - size - _FOOTER) < 0:
                return
            event = file.read(size)
            yield header + event + file.read(_FOOTER), event
