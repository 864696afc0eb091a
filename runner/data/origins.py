"""Saying where a sample of a dataset comes from."""

from bisect import bisect_right
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from runner.data.folds import View
from runner.introspection.members import read
from runner.protocols import InputMembers, Row


def origin_of(dataset: Any, index: int) -> Row:
    """Such as its file, row or text. Empty for a dataset that does not say."""
    if callable(origin := read(InputMembers, dataset).origin):
        return dict(origin(index))
    if isinstance(dataset, Subset | View):
        return origin_of(dataset.whole if isinstance(dataset, View) else dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return origin_of(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    if any(kind.__module__ == "torchvision.datasets.folder" for kind in type(dataset).__mro__):
        return {"input": str(dataset.samples[index][0])}
    return {}


def sample_name(dataset: Any, index: int) -> str:
    """For a message: the index, and the origin if there is one."""
    origin = origin_of(dataset, index).items()
    said = ", ".join(f"{name} {value!s:.200}".removeprefix("input ") for name, value in origin)
    return f"{index} ({said})" if said else str(index)
