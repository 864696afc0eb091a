"""The run in progress, as users' code sees it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.config.clock import Clock
from runner.engine.ema import Ema
from runner.engine.frozen import FrozenModels
from runner.engine.guard import Guard
from runner.engine.journal import Journal
from runner.engine.optimizer_modes import EvalWeights
from runner.errors import ConfigError
from runner.introspection.layer_summary import remember_buffers
from runner.models.lora import adapter_off
from runner.optim.values import Values
from runner.parallel.gathering import gather_rows
from runner.parallel.group import Group
from runner.tensors.copies import snapshot

log = logging.getLogger(__name__)


@dataclass
class Run:
    """Callbacks get it, and so do tasks and evaluators that have a parameter named `run`."""

    model: nn.Module
    optimizer: Optimizer | None  # None where nothing is trained: in the trial before the first step, and in `eval`
    clock: Clock
    group: Group
    directory: Path
    step: int = 0  # updates done
    metrics: dict[str, float] = field(default_factory=dict)  # of the latest validation
    stop_reason: str | None = None
    optimizers: dict[str, Optimizer] = field(default_factory=dict)  # by update; `optimizer` is the first
    journal: Journal | None = field(default=None, repr=False)  # None, like the optimizer
    ema: Ema | EvalWeights | None = field(default=None, repr=False)
    passes: int = field(default=1, repr=False)  # that each rank makes in a step
    values: Values = field(default_factory=Values, repr=False)  # of `schedules`, at this step
    guard: Guard | None = field(default=None, repr=False)
    updating: tuple[str, ...] = field(default=(), repr=False)  # in `before_update`: the `updates` that will be made
    split: str | None = field(default=None, repr=False)  # while a set is scored: val, val/<set> or test
    train_set: Any = field(default=None, repr=False)  # the user's own object; None where nothing is trained
    frozen: FrozenModels = field(default_factory=FrozenModels, repr=False)  # the models of `frozen`, by name

    def __post_init__(self) -> None:
        self._ever_trained: set[str] = set()  # the parameters that the freezer leaves trainable at some step
        self.engine_clock = self.clock  # A sweep may replace `clock` by one that notes when users' code reads it.
        self._has_said_no_average = False

    @property
    def skipped(self) -> bool:
        """Whether the guard left out the latest step."""
        return self.guard is not None and self.guard.left_out

    def log(self, name: str, value: object) -> None:
        """A number goes to metrics.jsonl and the logger; images, a figure, a matrix or text go to the logger."""
        if self.journal:
            self.journal.add(name, value)

    def stop(self, reason: str) -> None:
        """End the run after this step, as finished. One rank's call ends it on all."""
        if self.journal and self.stop_reason is None:
            self.stop_reason = str(reason)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's rows, in rank order, with gradients. Every rank must call this."""
        if self.passes > 1 and tensor.requires_grad:
            raise ConfigError(
                f"trainer.accumulate: run.gather sees one pass at a time, so with {self.passes} passes the loss would "
                "not be that of the whole batch. Set trainer.accumulate=1."
            )
        return gather_rows(tensor, self.group)

    def weights(self, averaged: bool = False) -> dict[str, Tensor]:
        """A copy of the model's whole state dict, on the CPU. Under FSDP every rank must call this.

        `averaged`: with `ema.decay`, the average, which is what validation scores.
        """
        state = self.model.state_dict()
        if averaged and self.ema:
            state.update({name: tensor.to(state[name].dtype) for name, tensor in self.ema.average.items()})
        return snapshot(state, "model")

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The model has the weights that validation scores: with `ema.decay` or a schedule-free optimizer, the average.

        Afterwards it has its own again, and the buffers and modes that it had.
        """
        if self.ema is None and self.journal and not self._has_said_no_average:
            self._has_said_no_average = True
            log.info("run.averaged(): this run keeps no average, so the model keeps its weights. ema.decay adds one.")
        modes, restore_buffers = [(m, m.training) for m in self.model.modules()], remember_buffers(self.model)
        torch.clear_autocast_cache()  # Within a task, it holds copies of the weights.
        try:
            with self.ema.applied() if self.ema else nullcontext():
                yield
        finally:
            torch.clear_autocast_cache()
            restore_buffers()
            for layer, is_training in modes:
                layer.training = is_training

    @contextmanager
    def adapter_off(self) -> Iterator[None]:
        """The model is its base, without what its adapter has learned. Its modes and `requires_grad` flags stay."""
        with adapter_off(self.model, self._ever_trained):
            yield

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "metrics": self.metrics, "stop_reason": self.stop_reason}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.metrics, self.stop_reason = state["step"], state["metrics"], state.get("stop_reason")
