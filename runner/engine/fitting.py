"""`trainer.accumulate=auto`: halving the passes of a step or a validation until they fit the device's memory."""

import gc
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from runner.errors import RunError
from runner.introspection.layer_summary import remember_buffers
from runner.loader.resizable import Resizable
from runner.parallel.agreement import Vote
from runner.parallel.gathering import fitting_pass
from runner.parallel.group import Group
from runner.protocols import Batch
from runner.system.devices import backend
from runner.system.internals import is_batch_norm
from runner.system.seeding import random_state_kept, remember_random_state
from runner.tasks.bound_task import BoundTask

log = logging.getLogger(__name__)
T = TypeVar("T")
Changes = list[list[int]]  # each: the step, which of its backward passes, and the most samples in a pass from then on
SMALLER_PASS = "mixed precision, trainer.activation_checkpointing, or smaller images or a shorter data.context"
SMALLER_STATE = (
    "training fewer weights (adapter=lora, a freezer), an optimizer with less state (optimizer=sgd), "
    "or trainer.parallel=fsdp on several GPUs"
)
NOTHING_FITS = f"Try {SMALLER_PASS}. If the weights and the optimizer fill the device, try {SMALLER_STATE}."


class _DidNotFit(Exception):
    """Raised on every rank when one has run out of memory."""


class Fitting:
    """Every rank makes the same calls, and so all cut their batches alike."""

    def __init__(self, split: str, loader: Resizable, model: nn.Module, group: Group, changes: Changes) -> None:
        """`changes` are those that the run has stored. They are repeated, and new ones are added to that list."""
        self.split, self.loader, self.model, self.group, self.changes = split, loader, model, group, changes
        self._place = [0, 0]
        self._failure: str | None = None

    def begin(self, step: int) -> None:
        self._place = [step, 0]

    def passes_over(self, batch: Batch, task: BoundTask, run_passes: Callable[[], T]) -> T:
        """Call `run_passes` until it fits. `batch` is cut again in place."""

        def attempt() -> T:
            with random_state_kept(self.group.device):  # Reading samples seeds the generators.
                self.loader.cut_again(batch)
            with self.watching():
                passes = run_passes()
            self.require_fit()
            return passes

        return self.repeat(task, attempt)

    def repeat(self, task: BoundTask, attempt: Callable[[], T]) -> T:
        """Call `attempt` with ever smaller passes until `require_fit` lets it end. A failed one leaves no trace."""
        self.loader.limit_to(limit_at(self.changes, self._place))
        began, journal = self.loader.limit, task.run and task.run.journal
        while True:
            restores = [remember_buffers(self.model), task.remember_state(), remember_random_state(self.group.device)]
            restores += [journal.remember()] if journal else []
            try:
                result = attempt()
                break
            except _DidNotFit as failure:
                self._halve(str(failure))
            for restore in restores:
                restore()
            gc.collect()
            backend(self.group.device.type).release_cached_memory()
        if self.loader.limit != began:
            self.changes.append([*self._place, self.loader.limit])
            self._say()
        self._place[1] += 1
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around passes that exchange nothing with other ranks. `require_fit` must follow."""
        self._failure = None
        try:
            with fitting_pass(self.loader.limit):
                yield
        except torch.OutOfMemoryError as error:
            self._failure = str(error) or "Out of memory."  # Not the error, whose frames hold the activations.

    def require_fit(self) -> None:
        if self.group.vote(Vote(out_of_memory=self._failure is not None))().out_of_memory:
            raise _DidNotFit(next(filter(None, self.group.gather(self._failure))))

    def _halve(self, failure: str) -> None:
        if self.loader.limit == 1:
            raise RunError(
                f"trainer.accumulate=auto: not even one sample of the {self.split} set fits in memory. {failure}\n"
                + NOTHING_FITS
            ) from None
        self.loader.limit_to(math.ceil(self.loader.limit / 2))

    def _say(self) -> None:
        limit, step = self.loader.limit, self._place[0]
        if self.split != "train":
            log.info(f"Out of memory: the {self.split} set is scored {limit} samples at a time on each rank.")
            return
        log.info(
            f"Out of memory at step {step}: from there on each rank takes {self.loader.passes} passes of up to {limit} "
            f"samples, as with trainer.accumulate={self.loader.passes}. The global batch stays the same."
        )
        if any(is_batch_norm(layer) and layer.training for layer in self.model.modules()):
            log.warning(
                f"Batch norm now takes its statistics from up to {limit} samples, which can change the results. "
                f"To keep larger passes, try {SMALLER_PASS}."
            )


def limit_at(changes: Changes, place: list[int]) -> int | None:
    return min((limit for *since, limit in changes if since <= place), default=None)
