"""The evaluators that call a module's `validation_step` or `test_step` with their hooks, and report what it logs."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from torch import nn

from runner.config.metrics import guess_mode
from runner.lightning.logged import Logged, scoring_names
from runner.lightning.steps import call_step, loss_in
from runner.lightning.traces import Undo, remember, without_trace
from runner.lightning.trainer import Trainer
from runner.parallel.gathering import in_filler

_RETURNED = "(returned)"  # the name under which the loss that a step returns is averaged


class Scoring:
    """One set's turn in a validation or a test. As in Lightning, the hooks run once around all the sets."""

    def __init__(self, trainer: Trainer, logged: Logged, split: str, stage: str | None = None) -> None:
        """`split` is val, val/<set> or test. `logged` is the same for all the sets of a validation."""
        self.trainer, self.logged, self.batches = trainer, logged, 0
        is_test = split == "test" and trainer.has("test_step")
        self.kind, self.stage = ("test", "test") if is_test else ("validation", "validate")
        self.stage = stage or self.stage
        name = split.partition("/")[2]
        self.number, self.sets = (trainer.val_sets.index(name), len(trainer.val_sets)) if name else (0, 1)
        self.takes_number = not is_test and len(trainer.val_sets) > 1  # as `dataloader_idx`

    def begin(self) -> None:
        if self.kind == "test":
            self.trainer.set_up(self.trainer.lightning_module, "test")
        if self.number == 0:
            self._call("model_eval", "start", "epoch_start")

    def update(self, model: nn.Module, batch: Any, samples: int) -> None:
        trainer, logged, index = self.trainer, self.logged, self.batches
        loader = [self.number] if self.takes_number else []
        self.batches, logged.samples = index + 1, samples
        with trainer.doing(self.stage, logged), without_trace(model, True) if in_filler() else nullcontext():
            batch = trainer.transferred(batch, self.number)
            if trainer.has(step := f"{self.kind}_step"):
                trainer.call(f"on_{self.kind}_batch_start", batch, index, *loader)
                output = call_step(trainer, step, batch, index, *loader)
                trainer.call(f"on_{self.kind}_batch_end", output, batch, index, *loader)
            else:
                output = training_step_alone(trainer, batch)
        if samples and (loss := loss_in(output)) is not None:
            logged.add(_RETURNED, "mean", loss, samples)
        logged.samples = 1

    def state(self) -> None:
        """The module holds most of it, so `compute` has the ranks exchange it."""

    def compute(self, states: list[Any]) -> Mapping[str, float]:
        values = self._results()
        names = scoring_names(values)
        return {names[name]: value for name, value in values.items()}

    def _results(self) -> dict[str, float]:
        """By the names that the module gave."""
        values = self._take()
        if self.number == self.sets - 1:
            self._call("epoch_end")
            values |= self._take()
            self._call("end")
            self.logged.reset_metrics()
        returned = values.pop(_RETURNED, None)
        has_loss = any("loss" in name.lower() for name in values)
        return values if has_loss or returned is None else values | {"loss": returned}

    def _take(self) -> dict[str, float]:
        values = self.logged.take_epoch(self.trainer.group, self.trainer.settings.loader.split_val)
        own = {name: value for name, value in values.items() if name != _RETURNED}
        forked = {f"{name}_epoch": value for name, value in own.items() if name in self.logged.forked}
        suffix = f"/dataloader_idx_{self.number}" if self.sets > 1 else ""
        self.trainer.note(own | {name + suffix: value for name, value in (own | forked).items()})
        return values

    def _call(self, *hooks: str) -> None:
        with self.trainer.doing(self.stage, self.logged):
            for hook in hooks if self.trainer.has(f"{self.kind}_step") else ():
                self.trainer.call(f"on_{self.kind}_{hook}")


class Alone(Scoring):
    """One batch by itself, without the hooks of an epoch, for `eval --samples`."""

    def values(self, model: nn.Module, batch: Any) -> dict[str, float]:
        with without_trace(model, True):
            self.update(model, batch, 1)
            values = self.compute([])
            self.logged.reset_metrics()
        return dict(values)

    def _call(self, *hooks: str) -> None:
        pass


class Trial(Scoring):
    """The one batch that runner tries before training. It is Lightning's sanity check, and leaves no trace."""

    def __init__(self, trainer: Trainer, declare: Callable[[dict[str, str]], None]) -> None:
        """`declare` gets the direction of each metric that has a known one, the most fit to monitor first."""
        split = f"val/{trainer.val_sets[0]}" if trainer.val_sets else "val"
        super().__init__(trainer, Logged(trainer.lightning_module), split, "sanity_check")
        self.declare = declare
        self.redo: Undo = lambda: None

    def update(self, model: nn.Module, batch: Any, samples: int) -> None:
        # The trial is not told which set its batch is from, and the step may expect another kind of batch from each.
        for number in range(self.sets):
            try:
                with without_trace(model):
                    self.number = 0
                    self.begin()
                    self.number = number
                    super().update(model, batch, samples)
                    self.number, self.redo = 0, remember(model)
                return
            except Exception:
                if number == self.sets - 1:
                    raise

    def compute(self, states: list[Any]) -> Mapping[str, float]:
        trainer, stated, noted = self.trainer, self.logged.directions(), dict(self.trainer.callback_metrics)
        names = [*self.logged.totals, *self.logged.metrics]
        try:
            with without_trace(trainer.lightning_module):
                self.redo()
                names = list(values := self._results())
        finally:  # Also where one batch is too little for a hook: the steps have logged their names by then.
            trainer.callback_metrics = noted
            short = scoring_names(name for name in names if name != _RETURNED)
            modes = {f"val/{new}": stated.get(name) or guess_mode(new) for name, new in short.items()}
            order = sorted(modes, key=lambda name: (name != "val/loss", "loss" not in name.lower()))
            self.declare({name: mode for name in order if (mode := modes[name])})
        return {short[name]: value for name, value in values.items()}


def training_step_alone(trainer: Trainer, batch: object) -> Any:
    """What `training_step` returns, where that is not training: nothing that it logs or collects is kept."""
    module = trainer.lightning_module
    with without_trace(module), trainer.doing(trainer.stage, Logged(module)):
        return call_step(trainer, "training_step", batch, 0)
