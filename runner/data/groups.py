"""Groups of samples that belong together, such as the images of one patient."""

from typing import Any

import numpy as np
from torch.utils.data import Subset

from runner.data.folds import View
from runner.loader.per_sample import as_array


def groups_of(dataset: Any) -> np.ndarray | None:
    """Each sample's group, if the dataset has `groups` with a value for each."""
    if isinstance(dataset, Subset | View):
        whole = groups_of(dataset.whole if isinstance(dataset, View) else dataset.dataset)
        return None if whole is None else whole[as_array(dataset.indices)]
    groups = getattr(dataset, "groups", None)
    return as_array(groups) if hasattr(groups, "__len__") and len(groups) == len(dataset) else None
