"""The objects that a run can be given from Python, as keyword arguments."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

from torch import nn

from runner.config.python_objects import GivenCallbacks, by_key
from runner.errors import ConfigError, suggestion
from runner.optim.own_groups import MakeOptimizer
from runner.protocols import Collate, Dataset, Task

Data = Dataset | Iterable[object]  # the latter: an IterableDataset


class GivenObjects(TypedDict, total=False):
    model: nn.Module
    train: Data
    val: Data | dict[str, Data]
    test: Data
    task: Task
    collate: Collate
    callbacks: GivenCallbacks
    sampler: Iterable[int] | Iterable[Sequence[int]]
    optimizer: MakeOptimizer
    data: object  # a LightningDataModule
    frozen: Mapping[str, nn.Module]


def given_by_key(given: GivenObjects) -> dict[str, object]:
    for name in given.keys() - GivenObjects.__annotations__.keys():
        raise ConfigError(f"There is no argument {name}=. {suggestion(name, GivenObjects.__annotations__)}")
    return by_key(given.get("callbacks"), **{name: value for name, value in given.items() if name != "callbacks"})
