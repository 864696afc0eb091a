"""Noticing that the training set has changed, where the loader's copy of it or a resume would miss that."""

import logging
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from runner.assembly.data.facts import is_live, is_stream
from runner.data.digests import digest, spread
from runner.introspection.held_models import holds_weights
from runner.loader.in_memory import InMemory
from runner.loader.multi_epoch import MultiEpoch
from runner.protocols import Loader
from runner.system.internals import write_count

log = logging.getLogger(__name__)
_SET_LIVE = "Set data.live=true to have each step read the set as it is then, and checkpoints hold its state_dict()"
_DEPTH = 5
_MOST_VALUES = 2000
_ENTRIES, _NUMBERS = 8, 4096  # that are looked at in a list of objects, and in one of numbers
_BYTES = 2**20  # that are looked at in an array


class StaleCheck:
    """It looks when the run starts, validates and saves, and so takes no time in a step."""

    def __init__(self, train: Any, model: nn.Module, loader: Loader, is_in_reach: bool) -> None:
        """`is_in_reach`: a callback or the task has the run during training, and so could change the set."""
        self.is_in_reach = is_in_reach
        self.is_live = is_live(train)  # and without a `state_dict`, or there is nothing to check
        self.dataset: Any = train.dataset if is_stream(train) or self.is_live else train
        self.model, self.has_warned = model, False
        self.size = None if isinstance(self.dataset, IterableDataset) else len(self.dataset)
        self.has_workers = isinstance(loader, MultiEpoch) and loader.num_workers > 0
        self.is_copied = self.has_workers or (is_stream(train) and not train.not_copied)
        self.tensors: list[tuple[Tensor, int | None]] = []  # with their write counts, where the loader has copies
        if isinstance(loader, InMemory) and type(train).__getitem__ is TensorDataset.__getitem__:
            pairs = zip(train.tensors, loader.tensors, strict=True)
            self.tensors = [(own, None if own is held else _writes(own)) for own, held in pairs]
        self.contents: dict[str, object] = {}

    def at_start(self, run: object) -> None:
        """Comes after users' callbacks: streams and workers get their copies only at the first step."""
        self.contents = _contents(self.dataset) if self.is_copied or self.is_in_reach else {}
        if not (self.is_copied or self.is_live):  # A set may count its reads, or remember what it has read.
            self.contents = {path: value for path, value in self.contents.items() if isinstance(value, tuple)}
        self()

    def __call__(self) -> None:
        if not self.has_warned and (finding := self._finding()):
            self.has_warned = True
            fix = "Give it state_dict() and load_state_dict()" if self.is_live else _SET_LIVE
            log.warning(f"data.train {finding}. {fix}.")

    def _finding(self) -> str | None:
        if self.size is not None and (size := len(self.dataset)) != self.size:
            if self.is_live:
                return f"now has {size:,} samples, and a resume would find the {self.size:,} that it began with"
            return f"now has {size:,} samples, and training goes on as if it had the {self.size:,} that it began with"
        if self.tensors and self._tensors_differ():
            return "has other values in its tensors now, and training goes on with those that it began with"
        if self.has_workers and holds_weights(self.dataset, self.model):
            return "holds the model, and each loader worker has its own copy of that, which training does not update"
        now = _contents(self.dataset) if self.contents else {}
        if changed := next((path for path, value in self.contents.items() if now.get(path, value) != value), None):
            if not self.is_copied:
                return f"has changed ({type(self.dataset).__name__}{changed}), and a resume would lose that change"
            when = "each loader worker made as it began" if self.has_workers else "is made as each pass begins"
            return f"has changed ({type(self.dataset).__name__}{changed}), and training reads a copy that {when}"
        return None

    def _tensors_differ(self) -> bool:
        now = self.dataset.tensors
        if len(now) != len(self.tensors):
            return True
        return any(
            writes not in (None, _writes(old)) or not (new is old or torch.equal(new.to(old), old))
            for new, (old, writes) in zip(now, self.tensors, strict=True)
        )


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else write_count(tensor)


def _contents(dataset: object) -> dict[str, object]:
    """A sample of what a dataset holds, by where it is. Models, caches and libraries' objects are left out."""
    seen: set[int] = set()

    def visit(value: Any, path: str, depth: int) -> Iterator[tuple[str, object]]:
        if isinstance(value, int | float | str):
            yield path, repr(value)  # NaN would not equal itself.
        elif isinstance(value, Tensor | np.ndarray):
            yield path, _sampled(value)
        elif depth and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, list | tuple | deque) and value and isinstance(value[0], int | float):
                numbers = islice(value, 0, None, -(-len(value) // _NUMBERS))
                yield path, (len(value), repr([each for each in numbers if isinstance(each, int | float)]))
                return
            if isinstance(value, list | tuple | deque | dict | set):
                yield path, len(value)
            for name, child in _children(value, is_root=value is dataset):
                yield from visit(child, path + name, depth - 1)

    return dict(islice(visit(dataset, "", _DEPTH), _MOST_VALUES))


def _children(value: Any, is_root: bool) -> list[tuple[str, object]]:
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", value[index]) for index in spread(len(value), _ENTRIES)]
    if isinstance(value, dict):
        return [(f"[{key!r}]", entry) for key, entry in islice(value.items(), _ENTRIES)]
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_library = "-packages" in file or module.partition(".")[0] in sys.stdlib_module_names
    is_open = is_root or isinstance(value, Dataset | SimpleNamespace) or not is_library
    if not is_open or module.startswith("runner.") or isinstance(value, nn.Module):
        return []
    attributes: Mapping[str, object] = getattr(value, "__dict__", {})
    return [(f".{name}", member) for name, member in attributes.items() if "cache" not in name.lower()]


def _sampled(array: Tensor | np.ndarray) -> object:
    """Memory that the copies share is never stale, and neither is a file's."""
    if isinstance(array, Tensor):
        if array.layout != torch.strided or array.is_quantized or array.requires_grad or not array.is_cpu:
            return None
        if array.is_shared() or not array.numel():
            return tuple(array.shape)
    elif (
        (not array.flags.owndata and not isinstance(array.base, np.ndarray | Tensor))
        or isinstance(array, np.memmap)
        or isinstance(array.base, np.memmap)
        or array.dtype.hasobject
    ):
        return array.shape
    rows = array[:: max(array.nbytes // _BYTES, 1)] if array.ndim else array
    if isinstance(rows, Tensor):
        rows = rows.resolve_conj().contiguous().flatten().view(torch.uint8).numpy()
    return tuple(array.shape), digest(rows)
