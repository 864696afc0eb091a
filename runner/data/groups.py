"""Groups of samples that belong together, such as the images of one patient."""

from collections.abc import Sized
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from runner.data.folds import View
from runner.errors import ConfigError
from runner.loader.per_sample import as_array


def groups_of(dataset: Any) -> np.ndarray | None:
    """Each sample's group, if the dataset has `groups` with a value for each."""
    try:
        return checked_groups("", dataset)
    except ConfigError:
        return None


def checked_groups(key: str, dataset: Any) -> np.ndarray | None:
    """As `groups_of`, but `groups` that cannot be used are refused."""

    def refusal(fault: str) -> ConfigError:
        return ConfigError(
            f"{key}: {type(dataset).__name__}.groups {fault}. It needs one number or name for each sample. If it does "
            "not say which samples must stay together, set data.keep_groups=false."
        )

    stated = None if isinstance(dataset, IterableDataset) else getattr(dataset, "groups", None)
    if stated is None and isinstance(dataset, Subset | View):
        whole = checked_groups(key, dataset.whole if isinstance(dataset, View) else dataset.dataset)
        return None if whole is None else whole[as_array(dataset.indices)]
    if stated is None and isinstance(dataset, ConcatDataset):
        parts = [found for part in dataset.datasets if (found := checked_groups(key, part)) is not None]
        if parts and len(parts) < len(dataset.datasets):
            raise refusal("is missing from some of its datasets")
        return _comparable(np.concatenate(parts)) if parts else None
    if stated is None:
        return None
    try:
        groups = as_array(stated) if isinstance(stated, Sized) else None
    except ValueError:  # Its entries are lists of several lengths.
        groups = None
    if groups is None or groups.ndim != 1:
        raise refusal(f"is a {type(stated).__name__} that is not a flat list")
    if len(groups) != len(dataset):
        raise refusal(f"has {len(groups)} values for {len(dataset)} samples")
    if groups.dtype.kind in "fO" and (gaps := [n for n, value in enumerate(groups.tolist()) if _is_missing(value)]):
        raise refusal(f"has no value for sample {gaps[0]}")
    return _comparable(groups)


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def _comparable(groups: np.ndarray) -> np.ndarray:
    """Objects of several types cannot be sorted, so they count by their text."""
    return groups.astype(str) if groups.dtype.hasobject and set(map(type, groups)) != {str} else groups
