"""`task=lightning`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.engine.run import Run
from runner.errors import ConfigError, RunError
from runner.lightning.fit import Fit
from runner.lightning.kinds import check_module
from runner.lightning.logged import Logged
from runner.lightning.scoring import Alone, Scoring, Trial, training_step_alone
from runner.lightning.steps import call_step, loss_in
from runner.lightning.trainer import Trainer
from runner.parallel.gathering import in_filler
from runner.protocols import Output, Row


class Lightning:
    """Trains and scores a `LightningModule` through its own steps. `ignore` names hooks that it may go without."""

    trainer: Trainer  # The assembly sets these two.
    fit: Fit | None = None

    def __init__(self, ignore: Sequence[str] = ()) -> None:
        self.ignore = ignore
        self.metric_modes: dict[str, str] = {}  # The trial before training fills it.
        self._scored: Logged | None = None

    def prepare(self, model: nn.Module, facts: object, run: Run) -> None:
        check_module(model, self.ignore)
        trainer = self.trainer
        trainer.attach(model)
        trainer.run = run
        trainer.prepare_data(model, run.group)
        trainer.set_up(model, "fit")
        trainer.call("configure_model")
        check_module(model, self.ignore)  # `setup` may turn to manual optimization.

    def release(self, model: nn.Module) -> None:
        self.trainer.detach()

    def __call__(self, model: nn.Module, batch: Any, run: Run) -> Output:
        if self.fit and run.split is None and torch.is_grad_enabled():
            return self.fit.train_on(batch, run)
        # This is a trial, or the loss for a validation in which the module logs no metric.
        if (loss := loss_in(training_step_alone(self.trainer, self.trainer.transferred(batch)))) is None:
            raise RunError("training_step returned no loss.")
        return Output({"loss": loss})

    def evaluator(self, run: Run) -> Scoring:
        trainer = self.trainer
        trainer.follow_device()
        if run.split is None:
            return Trial(trainer, self.metric_modes.update)
        if in_filler():
            return Scoring(trainer, Logged(trainer.lightning_module), run.split)
        self._scored = self._scored or Logged(trainer.lightning_module)
        scoring = Scoring(trainer, self._scored, run.split)
        scoring.begin()
        return scoring

    def _as_validated(self, model: nn.Module, batch: Any, run: Run) -> Output:
        """The loss of `validation_step`, which need not be that of `training_step`."""
        values = Alone(self.trainer, Logged(self.trainer.lightning_module), run.split or "val").values(model, batch)
        if "loss" not in values:
            return self(model, batch, run)
        return Output({"loss": torch.tensor(values.pop("loss"), dtype=torch.float64)}, values)

    def predict(self, model: nn.Module, inputs: Any) -> list[Row]:
        """A row for each input, with what `predict_step` or else `forward` returns."""
        trainer = self.trainer
        with trainer.doing("predict", Logged(model)):
            output = call_step(trainer, "predict_step", inputs, 0) if trainer.has("predict_step") else model(inputs)
        columns = output if isinstance(output, Mapping) else {"prediction": output}
        if not all(isinstance(column, Tensor | list) for column in columns.values()):
            raise ConfigError(
                f"predict: the module returns a {type(output).__name__}. Have predict_step return a tensor or a list "
                "with an entry for each input, or a dict of those."
            )
        lists = [column.tolist() if isinstance(column, Tensor) else column for column in columns.values()]
        return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
