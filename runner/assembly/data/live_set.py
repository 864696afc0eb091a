"""A live training set before its first step: what may be read of it, and taking back what that has changed."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from runner.assembly.blueprint import Auto, Part
from runner.assembly.data.facts import Unread
from runner.errors import ConfigError
from runner.introspection.held_models import held_modules
from runner.introspection.layer_summary import untouched
from runner.introspection.members import methods, read
from runner.loader.iterable.checksum import checksum
from runner.protocols import DatasetMembers, Stateful

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LivePart(Part):
    def make(self, auto: Auto | None = None, *first: object) -> "LiveSet":
        return LiveSet(super().make(auto, *first))


class LiveSet:
    """Wraps the user's dataset. Its own items are for trial passes and for measuring."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.name = dataset, type(dataset).__name__
        self.is_stream = isinstance(dataset, IterableDataset)
        is_indexable = all(hasattr(dataset, name) for name in ("__len__", "__getitem__"))
        if isinstance(dataset, DataLoader | str | type | tuple) or not (self.is_stream or is_indexable):
            raise ConfigError(
                f"data.train: a {self.name} cannot be a live set. Give an object with __len__ and __getitem__, or a "
                "torch.utils.data.IterableDataset."
            )
        members = read(DatasetMembers, dataset)
        if members.mixed_sources or members.own_order:
            raise ConfigError(f"data.live: {self.name} fixes its order before the first step. Set data.live=false.")
        self.facts, self.classes, self.use_preprocessing = members.facts, members.classes, members.use_preprocessing
        self.targets, self.target_transform = members.targets, members.target_transform
        self.has_state = "state_dict" in methods(Stateful, dataset)
        self.why_inexact = None if self.has_state else f"data.train is live, and {self.name} has no state_dict()"
        self._restore: Callable[[], None] | None = None
        self._is_measured = False
        self._modules = held_modules(dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        self._restore = self._restore or self._remember()
        with ExitStack() as stack:
            for module in self._modules:
                stack.enter_context(untouched(module))
            return self.dataset[index]

    def for_trials(self) -> "LiveSet | Unread":
        if self.is_stream:
            return Unread("a live stream is read only by the steps")
        if not len(self):
            return Unread("the live set is still empty")
        if hasattr(self.dataset, "at_start"):
            try:
                self[0]
            except Exception:  # If that is not the reason, the first step shows the error.
                return Unread("the live set cannot be read until its at_start is called")
        return self

    def say_measured(self) -> None:
        if not self._is_measured:
            self._is_measured = True
            log.warning(
                f"data.train is live, and the number of classes or other statistics of its targets are measured once, "
                f"on the {len(self):,} samples that it has now. If later ones differ, set those values in the config."
            )

    def forget_trials(self) -> None:
        if self._restore:
            self._restore()
        self._restore = None

    @contextmanager
    def state_kept(self) -> Iterator[None]:
        restore = self._remember()
        try:
            yield
        finally:
            restore()

    def _remember(self) -> Callable[[], None]:
        dataset = self.dataset
        if len(methods(Stateful, dataset)) < 2:
            return lambda: None
        state = copy.deepcopy(dataset.state_dict())
        before = checksum(dataset.state_dict(), 0)

        def restore() -> None:
            # Loading may replace a list that a callback holds too, so it is done only where it is needed.
            if checksum(dataset.state_dict(), 0) != before:
                dataset.load_state_dict(state)

        return restore
