"""The released loop and steps, over today's."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from runner.assembly import trainer as assembly
from runner.assembly.experiment import Experiment
from runner.checkpoint.saving import Checkpoints
from runner.config.settings import Settings, TrainerSettings
from runner.engine import loop, trainer
from runner.engine.callbacks import Callbacks
from runner.engine.checklist import Checklist
from runner.engine.compiling import step as compiling
from runner.engine.ema import Ema
from runner.engine.objective import Objective, Update
from runner.engine.passes import Passes
from runner.engine.precision import new_scaler
from runner.engine.run import Run
from runner.engine.step import Step
from runner.engine.stopping import Requests, Stop
from runner.engine.validation.monitor import Monitor
from runner.engine.validation.validator import Validator
from runner.optim.schedule import Schedule
from runner.parallel.group import Group
from runner.parallel.wrappers import Local
from runner.protocols import Loader
from runner.stats.reporter import Reporter
from runner.stats.training import TrainingStats
from runner.store.run_dir import RunDir


class Control(Requests):
    def __init__(self, group: Group, stop_signal: Callable[[], int], every_minutes: float | None) -> None:
        super().__init__(group, stop_signal, every_minutes)

    def poll(self) -> tuple[int, bool]:
        """The signal to stop for (or 0), and whether to save."""
        save_due = self.check(0)[1]
        return self.signal, save_due


class TrainStep(Step):
    def __init__(
        self,
        parallel: Local,
        optimizer: Optimizer,
        group: Group,
        seed: int,
        precision: str = "fp32",
        clip_grad_norm: float | None = None,
    ) -> None:
        self.parallel, self.optimizer, self.scaler = parallel, optimizer, new_scaler(group.device, precision)
        updates = [Update(optimizer, list(parallel.task_module.parameters()))]
        objective = Objective("", parallel.task_module.task, updates, parallel, self.scaler, active=updates)
        super().__init__([objective], Passes(group, precision), seed, clip_grad_norm)


class CompiledStep(compiling.CompiledStep):
    def __init__(self, *arguments: Any, batch_size: int, accumulate: int) -> None:
        eager = TrainStep(*arguments)
        self.parallel, self.optimizer, self.scaler = eager.parallel, eager.optimizer, eager.scaler
        precision: Any = eager.passes.precision
        settings = TrainerSettings(accumulate=accumulate, precision=precision, clip_grad_norm=eager.clip)
        super().__init__(eager.objectives, eager.passes, arguments[3], settings, batch_size)


class Trainer(trainer.Trainer):
    def __init__(
        self,
        settings: Settings,
        run: Run,
        schedule: Schedule,
        loader: Loader,
        train_step: Step,
        stats: TrainingStats,
        validator: Validator | None,
        monitor: Monitor | None,
        ema: Ema | None,
        checkpoints: Checkpoints,
        callbacks: Callbacks,
        **later: Any,
    ) -> None:
        parts = (settings, run, schedule, loader, train_step, stats, validator, monitor, ema, checkpoints, callbacks)
        later.setdefault("checklist", Checklist(run.group))
        super().__init__(*parts, **later)

    def train(self, reporter: Reporter, control: Requests) -> int:
        """Train to the end and return 0, or stop early for a signal and return its number."""
        return control.signal if loop.train(self, reporter, control) is Stop.SIGNAL else 0

    def final_weights(self) -> dict[str, Tensor]:
        self.run.ema = self.ema
        return self.run.weights(averaged=True)


def build_trainer(
    experiment: Experiment, parallel: Local, monitor: Monitor | None, group: Group, directory: RunDir
) -> Trainer:
    built = assembly.build_trainer(experiment, parallel, monitor, group, directory)
    return Trainer(**{field.name: getattr(built, field.name) for field in fields(built)})
