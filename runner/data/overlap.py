"""Finding the held-out samples whose input is also in the training set, byte for byte."""

import hashlib
import itertools
import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from runner.data.copies import Files, Pairs, alike_in_the_middle, equal_keys, equal_rows, row_hashes
from runner.data.digests import spread
from runner.data.folds import TensorView, View, holds_tensors, unaugmented
from runner.data.origins import origin_of
from runner.data.text.ragged import Ragged
from runner.loader.packed import Packed
from runner.loader.per_sample import as_array
from runner.protocols import Dataset
from runner.tasks.conventions import input_fields

_NEIGHBOURS = 64
_MANY_VALUES = 16  # A vector with so many different numbers is not met twice by chance.
_LONG_TEXT = 50  # Nor is a text with so many tokens.
_SPARE_BITS = 16  # allow for columns that depend on each other
_ROWS_SAMPLED = 4096


class Unreadable(Exception):
    """Its message is the type of an object in a sample that has no bytes to compare."""


@dataclass
class Overlap:
    pairs: Pairs
    read: int  # of the held-out samples
    read_of_training: int
    recurring: float = 0.0  # the share of training samples that have a copy there, if inputs may recur by chance
    may_recur: bool = field(default=False, compare=False)

    @property
    def is_leak(self) -> bool:
        """Short texts and rows of categories recur by nature, and then they do so within the training set too."""
        return self._exceeds(3, bool(self.recurring))

    @property
    def is_telling(self) -> bool:
        """Whether to warn a user who has not asked. That takes more, where a few copies may be chance."""
        return self._exceeds(4, max(3, self.read / 100)) if self.may_recur else bool(self.pairs)

    def _exceeds(self, deviations: int, margin: float) -> bool:
        expected = self.read * self.recurring
        return len(self.pairs) > expected + deviations * math.sqrt(expected * (1 - self.recurring)) + margin


def find_overlaps(train: Dataset, held_out: Mapping[str, Dataset], seconds: float = math.inf) -> dict[str, Overlap]:
    """Samples that are files are compared as files. Items are read, each side for at most `seconds`."""
    found, keys = builtin_overlaps(train, held_out), None
    files = _own_files(train) if len(found) < len(held_out) else None
    for name, dataset in held_out.items():
        if name in found:
            continue
        if files and (own := _own_files(dataset)):
            found[name] = Overlap(files.copies_in(own), len(dataset), len(train))
            continue
        keys = keys or _digests(train, seconds)
        held = _digests(dataset, seconds / len(held_out))
        repeated = sum(count for count in Counter(keys.values()).values() if count > 1) if _may_recur(train) else 0
        found[name] = Overlap(equal_keys(held, keys), len(held), len(keys), repeated / len(keys))
    return {name: found[name] for name in held_out}


def builtin_overlaps(train: Dataset, held_out: Mapping[str, Dataset]) -> dict[str, Overlap]:
    """For those sets that can be compared without reading an item: the built-in ones of files, rows and texts."""
    ours, found = _stored(train), {}
    for name, dataset in held_out.items() if ours else ():
        theirs, sizes = _stored(dataset), (len(dataset), len(train))
        if isinstance(ours, Files) and isinstance(theirs, Files):
            found[name] = Overlap(ours.copies_in(theirs), *sizes)
        elif isinstance(ours, _Rows) and isinstance(theirs, _Rows):
            pairs = ours.copies_in(theirs)
            may_recur = bool(pairs) and ours.may_recur([original for _, original in pairs])
            found[name] = Overlap(pairs, *sizes, ours.recurring() if may_recur else 0, may_recur)
    return found


@dataclass
class _Rows:
    """Inputs that are in memory."""

    arrays: list[np.ndarray]
    lengths: np.ndarray | None = None  # of texts, whose one array has their hashes

    @cached_property
    def hashes(self) -> np.ndarray:
        return row_hashes(self.arrays)

    def copies_in(self, other: "_Rows") -> Pairs:
        rows = alike_in_the_middle(other.arrays[0], self.arrays[0])
        if rows is None:
            return equal_rows(other.arrays, self.arrays, self.hashes)
        few = [array[rows] for array in self.arrays]
        pairs = equal_rows(other.arrays, few, row_hashes(few)) if len(rows) else []
        return [(index, int(rows[place])) for index, place in pairs]

    def recurring(self) -> float:
        counts = np.unique(self.hashes, return_counts=True)[1]
        return float(counts[counts > 1].sum() / len(self.hashes))

    def may_recur(self, copied: list[int]) -> bool:
        """Whether rows like the `copied` ones could be equal by chance: short texts, or a table with few values."""
        if self.lengths is not None:
            return bool(np.median(self.lengths[copied]) < _LONG_TEXT)
        if self.arrays[0].ndim > 2:  # images
            return False
        size = len(self.hashes)
        rows = spread(size, _ROWS_SAMPLED)
        counts = [np.unique(column, return_counts=True)[1] for array in self.arrays for column in array[rows].T]
        # Two rows agree in all columns once in 2**bits times, if the columns are independent.
        bits = -sum(math.log2(np.square(each / len(rows)).sum()) for each in counts)
        return bits < 2 * math.log2(size) + _SPARE_BITS


def _stored(dataset: Any) -> Files | _Rows | None:
    """The inputs of a built-in set as it holds them. A user's subclass may make others of them."""
    chosen: slice | np.ndarray = slice(None)
    while type(dataset) in (Subset, View, TensorView):
        chosen = as_array(dataset.indices)[chosen]
        dataset = dataset.whole if isinstance(dataset, View) else dataset.dataset
    module = type(dataset).__module__
    if not module.startswith("runner.data."):
        return None
    if isinstance(dataset, Packed):
        return _Rows([tensor.numpy()[chosen] for tensor in dataset.packed[:2]])
    if holds_tensors(dataset):
        return _Rows([dataset.tensors[0].numpy()[chosen]])
    if isinstance(tokens := getattr(dataset, "_tokens", None), Ragged):
        return _Rows([tokens.hashes()[chosen]], tokens.lengths[chosen])
    if module.startswith(("runner.data.images.", "runner.data.detection.")):
        return Files([dataset.origin(index)["input"] for index in np.arange(len(dataset))[chosen].tolist()])
    return None


def _own_files(dataset: Dataset) -> Files | None:
    """Each sample's file, if each is a whole file of its own."""
    paths: dict[str, None] = {}
    for index in range(len(dataset)):
        origin = origin_of(dataset, index)
        if origin.keys() != {"input"} or (path := str(origin["input"])) in paths or not os.path.isfile(path):
            return None
        paths[path] = None
    return Files(list(paths))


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
