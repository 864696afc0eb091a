"""Finding the held-out samples whose input is also in the training set, byte for byte."""

import hashlib
import itertools
import math
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from runner.data.digests import file_digest, spread
from runner.data.folds import holds_tensors, unaugmented
from runner.data.origins import origin_of
from runner.protocols import Dataset
from runner.tasks.conventions import input_fields

_NEIGHBOURS = 64
_MANY_VALUES = 16  # A vector with so many different numbers is not met twice by chance.


class Unreadable(Exception):
    """Its message is the type of an object in a sample that has no bytes to compare."""


@dataclass
class Overlap:
    pairs: list[tuple[int, int]]  # the index of each held-out copy, with that of a training sample
    read: int  # of the held-out samples
    read_of_training: int
    recurring: float = 0.0  # the share of training samples that have a copy there, if inputs may recur by chance


def find_overlaps(train: Dataset, held_out: Mapping[str, Dataset], seconds: float = math.inf) -> dict[str, Overlap]:
    """Samples that are files are compared as files. Items are read, each side for at most `seconds`."""
    found, files, keys = {}, _files(train), None
    for name, dataset in held_out.items():
        if files and (own := _files(dataset)):
            found[name] = Overlap(_same_files(own, files), len(own), len(files))
            continue
        keys = keys or _digests(train, seconds)
        held = _digests(dataset, seconds / len(held_out))
        repeated = sum(count for count in Counter(keys.values()).values() if count > 1) if _may_recur(train) else 0
        found[name] = Overlap(_pairs(held, keys), len(held), len(keys), repeated / len(keys))
    return found


def _pairs(held: Mapping[int, Hashable], train: Mapping[int, Hashable]) -> list[tuple[int, int]]:
    first = {key: index for index, key in reversed(list(train.items()))}
    return [(index, first[key]) for index, key in held.items() if key in first]


def _files(dataset: Dataset) -> dict[Path, int] | None:
    """Each sample's file with its size, if each is a whole file of its own."""
    files: dict[Path, int] = {}
    for index in range(len(dataset)):
        origin = origin_of(dataset, index)
        if origin.keys() != {"input"} or (path := Path(str(origin["input"]))) in files or not path.is_file():
            return None
        files[path] = path.stat().st_size
    return files


def _same_files(held: Mapping[Path, int], train: Mapping[Path, int]) -> list[tuple[int, int]]:
    """Only files of a size that both sets have are read."""
    sizes = set(held.values()) & set(train.values())

    def digests(files: Mapping[Path, int]) -> dict[int, str]:
        return {index: file_digest(path) for index, (path, size) in enumerate(files.items()) if size in sizes}

    return _pairs(digests(held), digests(train))


def _digests(dataset: Dataset, seconds: float) -> dict[int, bytes]:
    """By index, in rising order."""
    plain, deadline, found = unaugmented(dataset), time.monotonic() + seconds, {}
    if holds_tensors(plain):  # These are in memory, so all are read.
        rows = zip(*_arrays(input_fields(tuple(plain.tensors))), strict=True)
        return dict(enumerate(map(_digest, rows)))
    for index in _far_apart(len(plain)):
        found[index] = _digest(_arrays(input_fields(plain[index])))
        if time.monotonic() > deadline:
            break
    return dict(sorted(found.items()))


def _far_apart(size: int) -> Iterator[int]:
    """All indices below `size`, in an order whose beginning covers the whole set. Neighbours are cheap to read."""
    blocks = math.ceil(size / _NEIGHBOURS)
    stride = next(n for n in itertools.count(round(0.618 * blocks)) if math.gcd(n, blocks) == 1)
    for turn in range(blocks):
        first = turn * stride % blocks * _NEIGHBOURS
        yield from range(first, min(first + _NEIGHBOURS, size))


def _digest(arrays: Iterable[np.ndarray]) -> bytes:
    total = hashlib.sha256()
    for array in arrays:
        total.update(repr(array.shape).encode())
        total.update(array.tobytes())
    return total.digest()


def _may_recur(dataset: Dataset) -> bool:
    """Whether the inputs are tokens or a few numbers, and not images or long measurements."""
    arrays = (array for index in spread(len(dataset), 8) for array in _arrays(input_fields(dataset[index])))
    return not any(a.ndim > 1 or (a.dtype.kind == "f" and len(np.unique(a)) >= _MANY_VALUES) for a in arrays)


def _arrays(value: object) -> Iterator[np.ndarray]:
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense()
        yield (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()
    elif isinstance(value, Mapping | Sequence) and not isinstance(value, str | bytes):
        for entry in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(entry)
    elif value is not None:
        is_plain = isinstance(value, str | bytes | int | float) or hasattr(value, "__array_interface__")
        if not is_plain or (array := np.asarray(value)).dtype.hasobject:
            raise Unreadable(type(value).__name__)
        yield array
