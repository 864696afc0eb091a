"""Finding, in a checkpoint's nested dicts, the tensors that grow with the model."""

import copy
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

KeyPath = tuple[Any, ...]  # the keys that lead to a value


def grows_with_model(place: KeyPath) -> bool:
    """The weights, their average and the optimizers' state. Users' own parts get back ordinary tensors."""
    if place[0] == "state":
        return len(place) > 2 and re.fullmatch(r"ema|optimizer|updates\..+\.optimizer", place[1]) is not None
    return place[0] == "model"


def mapped(value: Any, change: Callable[[KeyPath, Any], Any], place: KeyPath = ()) -> Any:
    """`value` with each leaf of its dicts changed."""
    if not isinstance(value, Mapping):
        return change(place, value)
    new = copy.copy(value) if type(value) is OrderedDict else {}  # A state dict has the versions of its layers.
    for key, entry in value.items():
        new[key] = mapped(entry, change, (*place, key))
    return new
