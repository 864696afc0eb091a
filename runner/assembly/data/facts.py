"""What is known of the training data: the values for config keys that are left as `auto`."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeGuard

import torch
from torch.utils.data import IterableDataset, TensorDataset

from runner.errors import ConfigError, DataChanged
from runner.introspection.members import read
from runner.loader.no_data import NoData
from runner.protocols import DatasetMembers
from runner.system.progress import counted
from runner.tasks.labels import count_classes

if TYPE_CHECKING:
    from runner.assembly.data.live_set import LiveSet
    from runner.loader.iterable.stream import Stream

_DERIVED = ("input_shape", "num_classes", "num_outputs")
ENCODING = ("classes", "columns", "alphabet", "vocab_size")  # what the model's inputs and outputs stand for


def is_stream(dataset: object) -> "TypeGuard[Stream]":
    """`make_dataset` wraps each IterableDataset in a `Stream`, whose module is imported only then."""
    return isinstance(dataset, IterableDataset)


def is_live(dataset: object) -> "TypeGuard[LiveSet]":
    """With `data.live` the training set is wrapped in a `LiveSet`, whose module is imported only then."""
    return type(dataset).__module__ == "runner.assembly.data.live_set"


@dataclass(frozen=True)
class Unread:
    """Takes the place of training data that is not read before the first step."""

    why: str

    def __len__(self) -> int:
        return 0

    def __getitem__(self, index: int) -> NoReturn:
        raise ConfigError(
            f"data.train: {self.why}, so nothing can be measured on it before the first step. Give the values that are "
            "left as auto, such as model.input_shape and model.num_outputs, and a size for each lazy layer. Turn off "
            "what takes statistics from the data, such as task.standardize."
        )


class Facts(Mapping[str, Any]):
    """A data set states facts in a `facts()` method; sizes that it does not state are measured from it.

    They go into run.json, so a stored run is rebuilt without its training data.
    """

    def __init__(self, known: Mapping[str, Any], seed: int = 0, seeds_generators: bool = False) -> None:
        self.known, self.seed = dict(known), seed  # The run's seed, for a stream that can be read only once.
        self.seeds_generators = seeds_generators  # data.seed_generators
        self.train: Any = None  # of a stream, its first samples
        self.members = DatasetMembers()
        self.data_may_differ = False  # The user has accepted a change. The model keeps the facts it was built from.

    @property
    def has_samples(self) -> bool:
        """Whether `train` can be read."""
        return self.train is not None and not isinstance(self.train, Unread)

    def learn_from(self, train: Any) -> None:
        if isinstance(train, NoData):
            self.train = Unread("data=none has no samples")
            return
        if is_live(train):
            self.train, samples = train.for_trials(), None
        else:
            self.train, samples = (train.opening, train.length) if is_stream(train) else (train, len(train))
        self.members = read(DatasetMembers, train)
        stated = self.members.facts() if callable(self.members.facts) else {}
        try:
            stated = json.loads(json.dumps(stated))
        except TypeError as error:
            raise ConfigError(f"data.train: facts() must give numbers, text, lists and dicts: {error}") from error
        if self.data_may_differ:
            self.known.pop("train_samples", None)
            stated = {name: value for name, value in stated.items() if name in ENCODING or name not in self.known}
        elif is_live(train):  # What it states may change as it does.
            stated = {name: value for name, value in stated.items() if name in ENCODING or name not in self.known}
        if samples is not None:
            self.require_same("train_samples", samples)
        for name, value in stated.items():
            self.require_same(name, value)

    def require_same(self, name: str, value: object) -> None:
        if self.known.setdefault(name, value) != value:
            raise DataChanged(
                f"data.train is not the data that this run began with: its {name} was "
                f"{str(self.known[name])[:80]} and is now {str(value)[:80]}.\n"
                "Restore the data, or start a new run with init_from=."
                + ("" if self.data_may_differ else " To continue with the changed data, resume with --accept-data.")
            )

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        """The fact `name`, computed only if the run does not have it yet."""
        if name not in self.known:
            self.known[name] = compute()
        return self.known[name]

    def __getitem__(self, name: str) -> Any:
        if name not in self.known and name in self:
            return self.remember(name, getattr(self, f"_{name}"))
        return self.known[name]

    def __contains__(self, name: object) -> bool:
        return name in self.known or (name in _DERIVED and self.train is not None)

    def __iter__(self) -> Iterator[str]:
        return (name for name in dict.fromkeys([*self.known, *_DERIVED]) if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def targets(self) -> torch.Tensor:
        """Every training item's target."""
        return torch.cat(list(self.target_batches()))

    def target_batches(self, target_of: Callable[[Any], Any] | None = None) -> Iterator[torch.Tensor]:
        """The targets on the host, some at a time. Only a data set that keeps no array of them is read through."""
        train = self.train
        if is_live(train):
            train.say_measured()
        if isinstance(train, Unread):
            train[0]  # It refuses.
        elif isinstance(train, TensorDataset) and type(train).__getitem__ is TensorDataset.__getitem__:
            yield train.tensors[1].cpu()
        elif len(self.members.targets) == len(train) and not self.members.target_transform:
            yield torch.as_tensor(self.members.targets).cpu()
        else:
            for index in counted(len(train), "Reading the targets of data.train, which has no `targets`"):
                target = target_of(train[index]) if target_of else self._item(index)[1]
                yield torch.as_tensor(target)[None].to("cpu", copy=True)  # A view would keep all of its item in memory.

    def _item(self, index: int) -> Any:
        item = self.train[index]
        if not (isinstance(item, tuple | list) and len(item) >= 2 and hasattr(item[0], "shape")):
            raise ConfigError(
                f"model: sizes left as auto need items of (tensor, target), and data.train gives "
                f"{type(item).__name__}. Set them in the model's config."
            )
        return item

    def _input_shape(self) -> list[int]:
        return list(self._item(0)[0].shape)

    def _num_classes(self) -> int:
        if classes := self.known.get("classes") or self.members.classes:
            return len(classes)
        labels: set[int] = set()
        for targets in self.target_batches():
            if targets.is_floating_point() and targets.ndim == 1:
                raise ConfigError("data.train has fractional targets, not class numbers. Use task=regression.")
            if targets.is_floating_point():
                return targets.shape[1]
            labels.update(targets.long().unique().tolist())
        return count_classes(labels)

    def _num_outputs(self) -> int:
        if self.known.get("target_kind") == "number":
            return torch.as_tensor(self._item(0)[1]).numel()
        return self["num_classes"]
