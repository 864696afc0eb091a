"""Cutting any indexable data set into one fold and the rest."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from runner.data.splitting import Shares
from runner.introspection.members import read
from runner.loader.byte_images import ByteForm, byte_form
from runner.protocols import Dataset, DatasetMembers
from runner.system.progress import counted
from runner.system.seeding import random_state_kept

_PER_SAMPLE = ("targets", "sample_weights", "lengths")
_GROUPS = "data.folds: the training set's list of groups"
_SHARED = ("classes", "target_transform")


class View:
    """The samples of `whole` at `indices`. Unlike a `Subset`, it keeps members such as `targets` and `classes`."""

    def __init__(self, whole: Dataset, indices: np.ndarray, stated: Mapping[str, Any]) -> None:
        self.whole, self.indices, self._stated = whole, indices, stated
        self.held_out: View | None = None  # of the training view: its fold
        self.reader: Any = self._own_reader()
        self._members = read(DatasetMembers, self.reader)
        self.use_preprocessing = self._members.use_preprocessing
        self.geometry = self._geometry if self._members.geometry else None
        for name in (*_SHARED, *_PER_SAMPLE):
            if (member := getattr(whole, name, None)) is not None:
                setattr(self, name, member if name in _SHARED else _chosen(member, indices, len(whole)))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.reader[int(self.indices[index])]

    def facts(self) -> dict[str, Any]:
        return {**self._stated, **(self._members.facts() if callable(self._members.facts) else {})}

    def _byte_form(self) -> ByteForm | None:
        form = byte_form(self.reader)
        return form and ByteForm(partial(_read_at, form, self.indices), form.finish)

    def _own_reader(self) -> Dataset:
        # Each view is told the model's preprocessing, which must not apply twice.
        return copy.copy(self.whole) if read(DatasetMembers, self.whole).use_preprocessing else self.whole

    def _geometry(self, index: int) -> tuple[tuple[int, int], torch.Tensor, torch.Tensor]:
        assert self._members.geometry
        return self._members.geometry(int(self.indices[index]))


class TensorView(View, TensorDataset):
    """It has tensors of its own, so that the in-memory loader takes it."""

    __getitem__ = TensorDataset.__getitem__

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:  # type: ignore[override]
        return self.reader.tensors

    def _own_reader(self) -> Dataset:
        reader: Any = copy.copy(self.whole)
        reader.tensors = tuple(tensor[torch.from_numpy(self.indices)] for tensor in reader.tensors)
        return reader


def cut(whole: Dataset, folds: int, fold: int, target_kind: str | None, groups: np.ndarray | None = None) -> View:
    """The samples to train on. Its `held_out` is the fold. Samples with equal `groups` are in one fold."""
    labels = None if target_kind == "number" else _labels(whole, target_kind == "class")
    stated = {}
    if labels is not None and labels.dtype.kind != "U" and target_kind == "class":
        members = read(DatasetMembers, whole)
        if not (members.classes or (callable(members.facts) and members.facts().get("classes"))):
            stated["num_classes"] = int(labels.max()) + 1  # The fold may have the only sample of the last class.
    kind = TensorView if holds_tensors(whole) else View
    val = Shares("val", folds=folds, fold=fold)
    held = val.at_random(len(whole), labels) if groups is None else val.by_group(groups, _GROUPS, labels)
    rest = kind(whole, np.delete(np.arange(len(whole)), held), stated)
    rest.held_out = kind(unaugmented(whole), held, stated)
    return rest


def _read_at(form: ByteForm, indices: np.ndarray, index: int) -> tuple[Any, ...]:
    return form[int(indices[index])]


def holds_tensors(dataset: object) -> bool:
    return getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__


def _chosen(values: Any, indices: np.ndarray, size: int) -> Any:
    """The entries of `values` at `indices`. A value that has no entry for each sample is left as it is."""
    if callable(values):
        return partial(_chosen_from_call, values, indices, size)
    if not hasattr(values, "__len__") or len(values) != size:
        return () if hasattr(values, "__len__") and len(values) == len(indices) else values
    if isinstance(values, torch.Tensor):
        return values[torch.from_numpy(indices)]
    if hasattr(values, "__array__"):
        return np.asarray(values)[indices]
    return [values[index] for index in indices.tolist()]


def _chosen_from_call(method: Callable[[], Any], indices: np.ndarray, size: int) -> Any:
    return _chosen(method(), indices, size)


def unaugmented(dataset: Any) -> Any:
    if plain := read(DatasetMembers, dataset).without_augmentation:
        return plain()
    if isinstance(dataset, Subset):
        dataset = copy.copy(dataset)
        dataset.dataset = unaugmented(dataset.dataset)
    elif isinstance(dataset, View):
        dataset = copy.copy(dataset)
        dataset.reader = unaugmented(dataset.reader)
    elif isinstance(dataset, ConcatDataset):
        dataset = copy.copy(dataset)
        dataset.datasets = list(map(unaugmented, dataset.datasets))
    return dataset


def _labels(dataset: Any, has_classes: bool) -> np.ndarray | None:
    """Each sample's class, if it has just one. Only a set with classes and no array of them is read through."""
    members = read(DatasetMembers, dataset)
    if holds_tensors(dataset) and len(dataset.tensors) > 1:
        return _as_labels(dataset.tensors[1])
    if hasattr(members.targets, "__len__") and len(members.targets) == len(dataset) and not members.target_transform:
        return _as_labels(members.targets)
    if not (has_classes or members.classes):
        return None
    with random_state_kept(torch.device("cpu")):
        first = dataset[0]
        if not (isinstance(first, tuple | list) and len(first) > 1 and _as_labels([first[1]]) is not None):
            return None
        return _as_labels([dataset[index][1] for index in counted(len(dataset), "data.folds: reading the classes")])


def _as_labels(targets: Any) -> np.ndarray | None:
    first = next(iter(targets))
    if not (isinstance(first, int | str) or getattr(first, "ndim", None) == 0):
        return None
    if isinstance(targets, torch.Tensor):
        targets = targets.tolist()
    labels = np.array([target.item() if isinstance(target, torch.Tensor) else target for target in targets])
    return labels if labels.dtype.kind in "iubU" else None
