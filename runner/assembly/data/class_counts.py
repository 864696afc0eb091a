"""The class names and how many samples each split has of them, where that needs no item to be read."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from runner.assembly.data.facts import is_live
from runner.assembly.experiment import Components
from runner.introspection.members import read
from runner.loader.no_data import NoData
from runner.protocols import DatasetMembers


@dataclass
class ClassCounts:
    classes: list[str]
    sizes: dict[str, int]  # by split
    counts: dict[str, list[int]]  # by split, for those that have their targets at hand

    def lines(self, most: int) -> list[str]:
        more = f", and {len(self.classes) - most:,} more" if len(self.classes) > most else ""
        lines = [f"{len(self.classes):,} classes: {', '.join(self.classes[:most])}{more}"]
        for split, size in self.sizes.items():
            pairs = zip(self.classes[:most], self.counts.get(split, ()), strict=False)
            each = ", ".join(f"{name} {count:,}" for name, count in pairs)
            lines.append(f"{split}: {size:,} samples" + (f" ({each}{', ...' if more else ''})" if each else ""))
        return lines


def class_counts(components: Components) -> ClassCounts | None:
    classes = components.facts.known.get("classes") or _classes(components.train)
    if not isinstance(classes, list | tuple) or not classes:
        return None
    vals = {f"val.{name}": dataset for name, dataset in components.val_sets.items()} or {"val": components.val}
    sets = {
        split: data
        for split, data in {"train": components.train, **vals, "test": components.test}.items()
        if data is not None and not (isinstance(data, IterableDataset | NoData) or is_live(data))
    }
    counts = {}
    for split, dataset in sets.items():
        if (targets := _targets(dataset)) is not None:
            found = Counter(targets.tolist())
            if found.keys() <= set(range(len(classes))):
                counts[split] = [found[label] for label in range(len(classes))]
    return ClassCounts(list(map(str, classes)), {split: len(dataset) for split, dataset in sets.items()}, counts)


def _classes(dataset: object) -> object:
    return _classes(dataset.dataset) if type(dataset) is Subset else read(DatasetMembers, dataset).classes


def _targets(dataset: object) -> np.ndarray | None:
    if type(dataset) is Subset:
        whole = _targets(dataset.dataset)
        return None if whole is None else whole[[int(index) for index in dataset.indices]]
    members = read(DatasetMembers, dataset)
    targets: object = None if members.target_transform else members.targets
    if isinstance(dataset, TensorDataset) and type(dataset).__getitem__ is TensorDataset.__getitem__:
        targets = dataset.tensors[1] if len(dataset.tensors) > 1 else None
    if isinstance(targets, torch.Tensor):
        targets = targets.cpu().numpy() if targets.ndim == 1 and not targets.is_floating_point() else None
    if isinstance(targets, list | tuple) and all(isinstance(target, int | np.integer) for target in targets):
        targets = np.array(targets)
    if isinstance(targets, np.ndarray) and targets.dtype.kind in "iu" and targets.shape == (len(dataset),):  # type: ignore[arg-type]
        return targets
    return None
