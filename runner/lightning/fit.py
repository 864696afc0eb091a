"""The callback that calls a module's training hooks and steps its schedulers, in the order of Lightning's Trainer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from runner.engine.run import Run
from runner.errors import RunError
from runner.lightning.logged import Logged, training_name
from runner.lightning.modes import Modes
from runner.lightning.schedulers import Schedulers
from runner.lightning.steps import call_step, loss_in, samples_in
from runner.lightning.traces import without_trace
from runner.lightning.trainer import Trainer
from runner.parallel.gathering import in_filler
from runner.protocols import Output

_BEFORE_UPDATE = ("on_after_backward", "on_before_optimizer_step")


class Fit:
    """The task hands each training pass to `train_on`. The loop calls the other public methods."""

    def __init__(self, trainer: Trainer, schedulers: Schedulers | None) -> None:
        self.trainer, self.schedulers, module = trainer, schedulers, trainer.lightning_module
        self.logged, self.modes = Logged(module), Modes(module)
        self.begun: int | None = None  # the latest step that has had a pass
        self.passes: list[tuple[object, object, int]] = []  # of that step: the outputs, the batch and its samples
        self.totals_before = self.logged.totals
        self.awaits_validation = False  # The latest step is finished only after its validation.
        # Each of these two costs time, so the loop gets it only where it has work.
        if any(map(trainer.has, _BEFORE_UPDATE)):
            self.before_update = self._before_update
        self.follows_validation = trainer.has_validation and bool(
            trainer.has("on_train_epoch_end") or (schedulers and schedulers.follow_a_metric)
        )
        if self.follows_validation:
            self.after_validation = self._after_validation

    def check_before_training(self, run: Run, key: str) -> None:
        """A checkpoint is restored after this, so what these hooks reset does not undo a resume."""
        self.trainer.optimizers = list(run.optimizers.values()) or ([run.optimizer] if run.optimizer else [])
        self.trainer.follow_device()
        if self.schedulers:
            self.schedulers.start()
        with self._hooks(run.step):
            self.trainer.call("on_fit_start")
            self.trainer.call("on_train_start")

    def train_on(self, batch: object, run: Run) -> Output:
        trainer, logged = self.trainer, self.logged
        is_first, self.begun = self.begun != run.step, run.step
        if is_first:
            self.modes.apply()
            self.passes, self.totals_before = [], dict(logged.totals)
        with self._hooks(run.step), self._same_parameters_train():
            index = trainer.batch_index
            if is_first and index == 0:
                with torch.autocast(run.group.device.type, enabled=False):
                    trainer.call("on_train_epoch_start")
            batch = trainer.transferred(batch)
            with self._batch_of(samples := 0 if in_filler() else samples_in(batch)):
                if trainer.call("on_train_batch_start", batch, index) == -1:
                    raise RunError(
                        "on_train_batch_start returned -1, but each step has its samples, so runner cannot cut an "
                        "epoch short. To end the run, set self.trainer.should_stop."
                    )
                output = call_step(trainer, "training_step", batch, index)
                loss = self._loss(output, run)
                trainer.call("on_before_zero_grad", run.optimizer)
                trainer.call("on_before_backward", loss)
        if trainer.has("on_train_batch_end"):
            outputs = dict(output) if isinstance(output, Mapping) else {}
            self.passes.append((outputs if output is None else outputs | {"loss": loss.detach()}, batch, samples))
        return Output({"loss": loss}, logged.take_step(), 0 if output is None else None)

    def after_step(self, run: Run) -> None:
        trainer = self.trainer
        with self._hooks():
            if self.schedulers:
                self.schedulers.advance(run.step)
            for outputs, batch, samples in self.passes:
                with self._batch_of(samples):
                    trainer.call("on_train_batch_end", outputs, batch, trainer.batch_index)
        self.passes = []
        if run.skipped:
            self.logged.totals = self.totals_before
        for name, value in self.logged.take_step().items():
            run.log(name, value)
        period = trainer.settings.trainer.val_every_steps or run.engine_clock.steps_per_epoch
        is_due = run.step % period == 0 or run.step == run.engine_clock.total_steps
        self.awaits_validation = self.follows_validation and is_due
        if not self.awaits_validation:
            self._finish_step(run)

    def at_end(self, run: Run) -> None:
        """An epoch that the run's end cuts short ends after the last checkpoint, from which a longer run goes on."""
        trainer = self.trainer
        with self._hooks():
            if not trainer.is_last_batch:
                self._end_epoch(run)
            trainer.call("on_train_end")
            trainer.call("on_fit_end")
        for holder in (trainer.datamodule, trainer.lightning_module):
            if holder is not None:
                holder.teardown(stage="fit")

    def state_dict(self) -> dict[str, Any]:
        data_module = self.trainer.datamodule
        return {
            "logged": self.logged.state_dict(),
            "modes": self.modes.held,
            "callback_metrics": self.trainer.callback_metrics,
            "awaits_validation": self.awaits_validation,
            "data_module": {} if data_module is None else data_module.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.logged.load_state_dict(state["logged"])
        self.modes.held = state["modes"]
        self.trainer.callback_metrics, self.awaits_validation = state["callback_metrics"], state["awaits_validation"]
        if state["data_module"]:
            self.trainer.datamodule.load_state_dict(state["data_module"])

    def _before_update(self, run: Run) -> None:
        with self._hooks(run.step):
            self.trainer.call("on_after_backward")
            self.trainer.call("on_before_optimizer_step", run.optimizer)

    def _after_validation(self, run: Run) -> None:
        if self.awaits_validation:
            self._finish_step(run)
            self.awaits_validation = False

    def _finish_step(self, run: Run) -> None:
        if self.schedulers:
            self.schedulers.follow_metrics("step")
        if self.trainer.is_last_batch:
            self.modes.apply()
            with self._hooks():
                self._end_epoch(run)
            if self.schedulers:
                self.schedulers.follow_metrics("epoch")

    def _end_epoch(self, run: Run) -> None:
        self._report_epoch(run)
        if self.trainer.has("on_train_epoch_end"):
            self.trainer.call("on_train_epoch_end")
            self._report_epoch(run)
        self.logged.reset_metrics()

    def _report_epoch(self, run: Run) -> None:
        for name, value in self.logged.take_epoch(run.group).items():
            shown = f"{name}_epoch" if name in self.logged.forked else name
            self.trainer.note({name: value, shown: value})
            run.log(training_name(shown), value)

    @contextmanager
    def _hooks(self, step: int | None = None) -> Iterator[None]:
        """Around the module's code. `step` is the one under way; None: the hooks follow the latest."""
        trainer = self.trainer
        trainer.at = step
        try:
            with trainer.doing("train", self.logged), self.modes.watching():
                yield
        finally:
            trainer.at = None
        trainer.callback_metrics |= self.logged.latest
        self.logged.latest = {}

    @contextmanager
    def _batch_of(self, samples: int) -> Iterator[None]:
        """A rank without samples runs a filler, of which no metric and no list of outputs may keep a trace."""
        self.logged.samples = samples
        with nullcontext() if samples else without_trace(self.trainer.lightning_module, only_collected=True):
            yield
        self.logged.samples = 1

    @contextmanager
    def _same_parameters_train(self) -> Iterator[None]:
        """Within a step the ranks have already agreed which gradients they exchange."""
        parameters = list(self.trainer.lightning_module.parameters()) if self.trainer.group.size > 1 else []
        before = [parameter.requires_grad for parameter in parameters]
        yield
        if any(parameter.requires_grad and not flag for parameter, flag in zip(parameters, before, strict=True)):
            raise RunError(
                "The module has unfrozen parameters within a step, too late for the ranks to average their gradients. "
                "Do that in on_train_epoch_end or on_train_batch_end, or use `freezer`."
            )

    def _loss(self, output: object, run: Run) -> Tensor:
        if output is None and run.group.size == 1:  # No parameter gets a gradient, so the optimizer moves none.
            return torch.zeros((), device=run.group.device, requires_grad=True)
        if output is None:
            raise RunError(
                "training_step returned None, and the other ranks would wait for this one's gradients. "
                "To skip bad batches, return their loss and set guard.nonfinite=skip."
            )
        if (loss := loss_in(output)) is None:
            raise RunError('training_step must return its loss as a tensor of one number, or a dict with a "loss".')
        return loss
