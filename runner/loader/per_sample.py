"""What a data set says of each of its samples, also from behind torch's `Subset` and `ConcatDataset`."""

from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from runner.errors import ConfigError
from runner.introspection.members import read
from runner.protocols import Dataset, DatasetMembers, SampleMembers
from runner.system.devices import CPU, to_device
from runner.system.progress import counted


def as_array(values: Any) -> np.ndarray:
    """`np.asarray`, also for tensors that are on a device."""
    is_tensors = isinstance(values, list | tuple) and values and isinstance(values[0], Tensor)
    return np.asarray(to_device(values, CPU) if is_tensors or isinstance(values, Tensor) else values)


def numbers(dataset: Any, name: Literal["sample_weights", "lengths"]) -> np.ndarray:
    stated = getattr(read(SampleMembers, dataset), name)
    if stated is None and isinstance(dataset, Subset):
        return numbers(dataset.dataset, name)[as_array(dataset.indices)]
    if stated is None and isinstance(dataset, ConcatDataset):
        return np.concatenate([numbers(part, name) for part in dataset.datasets])
    owner, size = type(dataset).__name__, len(dataset)
    if stated is None:
        raise ConfigError(f"sampler: {owner} has no `{name}`. Give it that attribute, with a number for each sample.")
    values = as_array(stated)
    if values.shape != (size,) or values.dtype.kind not in "biuf":
        raise ConfigError(
            f"sampler: {owner}.{name} must be a list or array with a number for each of its {size} samples. "
            f"It is a {type(stated).__name__} of shape {values.shape} and type {values.dtype}."
        )
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise ConfigError(f"sampler: {owner}.{name}[{bad[0]}] is {values[bad[0]]}. Make it finite, and 0 or more.")
    return values.astype(np.float64)


def labels(dataset: Any) -> np.ndarray:
    """Each sample's class. Only a data set that keeps no array of them is read through."""
    members, reads = read(DatasetMembers, dataset), type(dataset).__getitem__
    if reads is TensorDataset.__getitem__ and len(dataset.tensors) > 1:
        values = dataset.tensors[1].cpu().numpy()
    elif len(members.targets) == len(dataset) and not members.target_transform:
        values = members.targets
    elif reads is Subset.__getitem__:
        return labels(dataset.dataset)[as_array(dataset.indices)]
    elif reads is ConcatDataset.__getitem__:
        return np.concatenate([labels(part) for part in dataset.datasets])
    else:
        values = [_label(dataset, index) for index in counted(len(dataset), "sampler: reading the classes")]
    found = as_array(values)
    if found.size != len(dataset) or found.dtype.kind == "O" or (found.dtype.kind == "f" and (found % 1 != 0).any()):
        raise _no_classes(dataset)
    return found.reshape(-1)


def _label(dataset: Dataset, index: int) -> object:
    item = dataset[index]
    if not (isinstance(item, tuple | list) and len(item) > 1 and as_array(item[1]).size == 1):
        raise _no_classes(dataset)
    return as_array(item[1]).item()


def _no_classes(dataset: Dataset) -> ConfigError:
    return ConfigError(
        f"sampler: balancing needs one class for each sample, which the targets of {type(dataset).__name__} are not. "
        "Give it `targets` with a class for each, or give it `sample_weights` and use sampler=weighted."
    )
