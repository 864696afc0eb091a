"""Applying a stored run's model to new files, or to inputs in memory."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from runner.border import read
from runner.build.experiment import Subject, check_dataset, make_dataset
from runner.build.trainer import pass_size
from runner.errors import ConfigError
from runner.inference.load import Stored, opened
from runner.loader.order import Order
from runner.loader.source import Source, to_device
from runner.protocols import Dataset, InputMembers, Row

Inputs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Dataset | torch.Tensor


def predict(stored: Stored, inputs: Inputs) -> list[Row]:
    """A row for each result. An input may have several, as an image has boxes, or none."""
    paths = _paths(inputs)
    with opened(stored) as (subject, group), torch.no_grad():
        task = subject.bound_task
        if task.members.predict is None:
            raise ConfigError(
                "The task has no predict method; docs/extending.md shows how to add it. From Python, call result.model."
            )
        dataset = _InMemory(inputs) if paths is None else _files(subject, paths)
        members, model = read(InputMembers, dataset), subject.model.to(group.device)
        order = Order(len(dataset), pass_size(subject, 1), shuffle=False)
        source, apply = Source(dataset, order, members.collate), task.with_run(task.members.predict)
        results: list[Row | list[Row]] = []
        for step in range(order.steps_per_epoch):
            results += apply(model, to_device(source[step].parts[0][0], group.device))
    return [
        (members.origin(index) if members.origin else {"input": index}) | found
        for index, result in enumerate(results)
        for found in (result or [{}] if isinstance(result, list) else [result])
    ]


def _paths(inputs: Inputs) -> list[Path] | None:
    entries: Sequence[Any] = inputs if isinstance(inputs, list | tuple) else [inputs]
    if not (entries and all(isinstance(entry, str | os.PathLike) for entry in entries)):
        return None
    paths = [Path(entry).expanduser().absolute() for entry in entries]
    for path in paths:
        if not path.exists():
            raise ConfigError(f"{path} does not exist.")
    return paths


def _files(subject: Subject, paths: list[Path]) -> Dataset:
    if "predict" not in subject.blueprint.data:
        raise ConfigError(
            "data.predict, which reads new files, is not defined for this run. docs/extending.md shows how to add it."
        )
    return make_dataset(subject.blueprint.data["predict"], subject.facts, paths, model=subject.model)


class _InMemory:
    """Inputs as the model takes them, one for each index. Of (input, target) pairs, the inputs."""

    def __init__(self, inputs: Any) -> None:
        if isinstance(inputs, Mapping) or hasattr(inputs, "iloc"):
            raise ConfigError(f"predict takes paths, a tensor, a list or a data set, not a {type(inputs).__name__}.")
        self.inputs = list(inputs) if isinstance(inputs, tuple) else inputs
        check_dataset("predict", self.inputs)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> Any:
        item = self.inputs[index]
        if isinstance(item, tuple) or (isinstance(item, list) and hasattr(item[0], "shape")):
            item = item[0]
        if isinstance(item, np.ndarray | list):
            item = torch.tensor(item)
            return item.to(torch.get_default_dtype()) if item.is_floating_point() else item
        if not isinstance(item, torch.Tensor | Mapping):
            raise ConfigError(f"predict: input {index} is a {type(item).__name__}. Give tensors, or the files' paths.")
        return item

    def collate(self, items: list[Any]) -> Any:
        """Images of several sizes stay a list, as a detector takes them."""
        return default_collate(items) if len({getattr(item, "shape", None) for item in items}) == 1 else items
