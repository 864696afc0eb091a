"""Saying where a sample of a dataset comes from."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from runner.data.folds import View
from runner.introspection.members import read
from runner.protocols import InputMembers, Row


def origin_of(dataset: Any, index: int) -> Row:
    """Such as its file, row or text. Empty for a dataset that does not say."""
    return dict(origins(dataset)(index))


def origins(dataset: Any) -> Callable[[int], Row]:
    """`origin_of`, for many samples of one dataset."""
    if callable(origin := read(InputMembers, dataset).origin):
        return origin
    if isinstance(dataset, Subset | View):
        of_whole = origins(dataset.whole if isinstance(dataset, View) else dataset.dataset)
        return lambda index: of_whole(int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        of_parts, starts = list(map(origins, dataset.datasets)), [0, *dataset.cumulative_sizes]

        def of_part(index: int) -> Row:
            part = bisect_right(starts, index) - 1
            return of_parts[part](index - starts[part])

        return of_part
    if any(kind.__module__ == "torchvision.datasets.folder" for kind in type(dataset).__mro__):
        return lambda index: {"input": str(dataset.samples[index][0])}
    return lambda index: {}


def sample_name(dataset: Any, index: int) -> str:
    """For a message: the index, and the origin if there is one."""
    origin = origin_of(dataset, index).items()
    said = ", ".join(f"{name} {value!s:.200}".removeprefix("input ") for name, value in origin)
    return f"{index} ({said})" if said else str(index)
