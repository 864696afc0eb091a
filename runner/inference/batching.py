"""From the inputs of `predict` to what its task gets, through the run's collate function if it has one."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from runner.assembly.experiment import Components, check_dataset
from runner.errors import ConfigError
from runner.protocols import Collate, Dataset

log = logging.getLogger(__name__)


class InMemory:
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
        if _is_training_item(item):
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


class Collated:
    """The run's collate function on one input at a time: on more it might sort them, or mix them."""

    def __init__(self, collate: Collate) -> None:
        self.collate = collate

    def __call__(self, items: list[Any]) -> Any:
        """The collate function expects training items, so an input without a target gets a dummy one."""
        (item,) = items
        if not (isinstance(item, Mapping) or (_is_training_item(item) and len(item) > 1)):
            item = (item[0] if _is_training_item(item) else item, torch.tensor(0))
        batch = self.collate([item])
        return batch[0] if isinstance(batch, tuple | list) and len(batch) == 2 else batch


def through_collate(components: Components, items: Dataset, stackable: bool) -> Collated | None:
    """The run's collate function, if it suits `items`. None: stack them as they are, if they are `stackable`."""
    collate = components.collate
    if collate is None or getattr(collate, "__module__", "").startswith("runner.tasks."):
        return None
    collated, first = Collated(collate), items[0]
    try:
        found = collated([first])
    except Exception as error:
        problem = f"it raised {type(error).__name__}: {error}"
        if not stackable:
            raise ConfigError(
                f"predict: data.collate does not take input 0: {problem}\nGive items as in training."
            ) from error
    else:
        # A predict method of one's own may be written for stacked inputs.
        is_builtin = getattr(components.bound_task.members.predict, "__module__", "").startswith("runner.tasks.")
        is_alike = isinstance(found, Mapping if isinstance(first, Mapping) else torch.Tensor)
        if is_builtin or is_alike or not stackable:
            return collated
        problem = f"it gives a {type(found).__name__}, and the task's predict gets inputs in the form that they came in"
    log.warning(f"predict leaves out data.collate, and stacks the inputs as they are: {problem}.")
    return None


def can_stack(dataset: Dataset) -> bool:
    try:
        first = dataset[0]
    except (ConfigError, TypeError, ValueError, RuntimeError):  # It is text, say.
        return False
    return not isinstance(first, str)


def _is_training_item(item: object) -> bool:
    return isinstance(item, tuple) or (isinstance(item, list) and hasattr(item[0], "shape"))
