"""Digests of data that a copy or a move leaves alone: no path, file name or date goes into them."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

_LENGTH = 16
_FILES_READ = 256
_BYTES_READ = 2**16


class Digests(NamedTuple):
    """What a data set's `content_digests()` gives."""

    source: str  # of the collection that the split is cut from, whatever the seed
    items: str  # of this split
    is_cut: bool = False  # whether the source holds other splits too


def digest(*parts: object) -> str:
    """Of arrays, bytes, and values that their `repr` states in full."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            total.update(f"{part.dtype}{part.shape}".encode())
            total.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            total.update(hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest())
    return total.hexdigest()[:_LENGTH]


def spread(size: int, most: int) -> list[int]:
    """Up to `most` indices below `size`, evenly apart, with the first and the last."""
    count = min(size, most)
    return [place * (size - 1) // max(count - 1, 1) for place in range(count)]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_LENGTH]


def files_digest(groups: Sequence[Sequence[Path]]) -> str:
    """Of every file's size, and of the middle of some files of each group."""
    parts: list[object] = []
    for files in groups:
        sizes = [path.stat().st_size for path in files]
        parts.append(sizes)
        for index in spread(len(files), max(_FILES_READ // len(groups), 1)):
            with files[index].open("rb") as file:
                file.seek(max(sizes[index] - _BYTES_READ, 0) // 2)
                parts.append(digest(file.read(_BYTES_READ)))
    return digest(*parts)
