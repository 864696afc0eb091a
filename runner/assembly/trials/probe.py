"""Trying the model on one batch before training: that it runs, its summary, its metrics' names and its layout."""

import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import nn

from runner.assembly.experiment import ADDS_MEANS, Components
from runner.config.metrics import guess_mode
from runner.config.names import builtin_value
from runner.engine.precision import HALF, autocast
from runner.engine.validation.monitor import Monitor
from runner.engine.validation.named_sets import on_set, set_and_metric
from runner.engine.validation.validator import named
from runner.errors import ConfigError, RunError, brief, suggestion
from runner.introspection.layer_summary import Summary, parameters_only, summarise, untouched
from runner.introspection.members import read
from runner.lightning.kinds import TASK
from runner.parallel.gathering import fitting_pass, slice_pass
from runner.parallel.wrappers import Sharded
from runner.protocols import PolicyMembers
from runner.system.devices import backend, to_device
from runner.tasks.bound_task import BoundEvaluator, BoundTask
from runner.tasks.means import measure

log = logging.getLogger(__name__)
T = TypeVar("T")
_WHERE = (
    "Validation reports the scalars from the task's Output, its evaluator and `metrics`. It does not report values "
    "from run.log."
)


class Probe:
    def __init__(
        self, components: Components, batch_size: int, device: torch.device, sharded: Sharded | None = None
    ) -> None:
        self.components, self.model, self.task = components, components.model, components.bound_task
        self.batch_size, self.device, self.sharded = batch_size, device, sharded
        self._names: list[str] | None = None  # of the evaluator's metrics
        self._means: list[str] = []  # the names of the task's mean losses, where they are added to those

    @cached_property
    def sample(self) -> tuple[Any, int]:
        self.components.require_trial_samples()
        batch, samples = self.components.sample(self.batch_size)
        return to_device(batch, self.device), samples

    def run(self) -> BoundEvaluator:
        evaluator = self.task.evaluator(alone=True)
        with self.task.state_kept(), self._as_a_pass():
            self.in_a_pass(lambda: evaluator.update(self.model, *self.sample))
        return evaluator

    def try_out(self, strict: bool = True) -> None:
        """Raise now what the first validation, or `run.gather`, would raise later. Unless `strict`, only warn."""
        if self.components.val is not None:
            self._validate(strict)
            self.task.adds_means = self.components.facts.known[ADDS_MEANS] = self._lacks_the_loss()
        elif self.task.metrics:
            if self.components.test is None:
                raise ConfigError("metrics needs data.val or data.test, and neither is set. Add one.")
            self._validate(strict)
        for dataset in list(self.components.val_sets.values())[1:]:
            Probe(replace(self.components, val=dataset), self.batch_size, self.device, self.sharded)._validate(strict)
        self.try_gathering(self.task)

    def try_gathering(self, task: BoundTask) -> None:
        trainer = self.components.settings.trainer
        if task.wants_run and (trainer.accumulate != 1 or trainer.slices):
            try:
                with untouched(self.model), torch.enable_grad(), task.state_kept(), self._as_a_pass():
                    self.in_a_pass(lambda: task(self.model, self.sample[0]))
            except ConfigError:
                raise
            except Exception:  # A task need not work in eval mode.
                pass

    def summary(self) -> Summary:
        try:
            return summarise(self.model, self.run, *self.sample)
        except ConfigError:
            raise
        except Exception as error:
            return parameters_only(self.model, f"No shapes or sizes: the model could not be traced ({brief(error)})")

    def model_inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The arguments that the task calls the model with; None if it calls only its parts."""
        calls = []
        hook = self.model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
        with hook, untouched(self.model):
            self.run()
        return calls[0] if calls else None

    def metric_names(self) -> list[str]:
        """The names of the validation metrics. Empty if one batch is too little to compute them."""
        if self._names is None:
            self._validate()
        if not self._names:
            return []
        # A declared one may need more samples than the trial had.
        return list(dict.fromkeys([*self._names, *self.task.members.metric_modes, *self._means]))

    @property
    def first_metric(self) -> str:
        """The one to monitor where neither the config nor the task names one."""
        metrics = self.task.metrics
        own = [name for name in self._names or () if not (metrics and metrics.gives(name.removeprefix("val/")))]
        return own[0] if own and "val/loss" not in own else "val/loss"

    def in_a_pass(self, work: Callable[[], T]) -> T:
        return self.sharded.trial(work) if self.sharded else work()

    def _as_a_pass(self) -> AbstractContextManager[None]:
        trainer = self.components.settings.trainer
        return slice_pass() if trainer.slices else fitting_pass() if trainer.accumulate == "auto" else nullcontext()

    def _validate(self, strict: bool = True) -> None:
        self._names = []
        with untouched(self.model), warnings.catch_warnings(action="ignore"):
            try:
                with self._precision():
                    evaluator = self.run()
                state = evaluator.state()
            except Exception as error:
                if isinstance(error, ConfigError) or strict:
                    updates = builtin_value(self.components.config, "updates").values()
                    if any(node and node.get("task") for node in updates):
                        error.add_note("Validation runs the top-level task, not an update's. Set it, or data.val=null.")
                    raise
                log.warning(f"A validation batch fails ({brief(error)}).")
                return
            try:
                with self.task.state_kept():
                    metrics = evaluator.compute([state])
            except Exception as error:  # One batch may have too few samples for a metric.
                if strict and isinstance(error, NameError | ImportError | ConfigError):
                    raise
            else:
                self._names = list(named(metrics))

    def _lacks_the_loss(self) -> bool:
        """Whether the task's evaluator leaves out a loss that the task can give in eval mode."""
        if not self.task.members.evaluator or "val/loss" in (self._names or ()):
            return False
        if self.components.blueprint.task.target == TASK and self.task.members.metric_modes:
            return False  # A LightningModule has chosen its metrics, and a second pass would be of no use to it.
        try:
            with untouched(self.model), self.task.state_kept(), self._precision():
                output = self.in_a_pass(lambda: self.task(self.model, self.sample[0]))
                self._means = [f"val/{name}" for name in measure(output)[1]]
        except RunError:  # As with torchvision's detectors, which then give boxes.
            log.info("There is no val/loss: the task gives no loss in eval mode.")
            return False
        except Exception as error:
            log.info(f"There is no val/loss: the task does not run in eval mode ({brief(error)}).")
            return False
        return True

    def _precision(self) -> AbstractContextManager[object]:
        return autocast(self.device, self.components.settings.trainer.precision)

    def suits_channels_last(self, precision: str) -> bool:
        """Whether to use channels-last: it speeds convolutions up on a CPU, and in half precision on a GPU."""
        wins = self.device.type == "cpu" or (backend(self.device.type).likes_channels_last and precision in HALF)
        if not wins or not any(isinstance(layer, nn.Conv2d) for layer in self.model.modules()):
            return False
        try:
            self.model.to(memory_format=torch.channels_last)
            with untouched(self.model):
                self.run()
            return True
        except Exception as error:
            log.info(f"Not using channels-last: {str(error).partition('(')[0].strip()}")
            self.model.to(memory_format=torch.contiguous_format)
            return False


def make_monitor(components: Components, policy: Any, probe: Probe) -> Monitor | None:
    """The run's monitor. A policy that follows a metric is told which, unless it names its own."""
    settings, members = components.settings, read(PolicyMembers, policy)
    if components.val is None:
        for key, wanted in (
            ("monitor.metric", settings.monitor.metric),
            ("early_stop.patience", settings.early_stop.patience),
            ("trainer.val_every_steps", settings.trainer.val_every_steps),
            ("trainer.val_batches", settings.trainer.val_batches and not settings.debug.mode),
            ("lr_policy", members.observe),
        ):
            if wanted:
                raise ConfigError(f"{key} needs validation, and data.val is not set. Add a validation set.")
        return None
    names, modes = probe.metric_names(), dict(components.bound_task.members.metric_modes)
    default, sets = next(iter(modes), probe.first_metric), list(components.val_sets)
    asked = [set_and_metric(name, sets)[1] for name in (settings.monitor.metric, members.metric) if name]
    modes |= {name: stated for name in asked if (stated := components.bound_task.mode_of(name))}
    metric, mode = resolve_metric(
        "monitor", settings.monitor.metric or default, settings.monitor.mode, names, modes, sets
    )
    if members.observe and hasattr(policy, "metric"):
        is_monitored = on_set(*set_and_metric(members.metric or metric, sets)) == metric
        own_mode = members.mode or (mode if is_monitored else None)
        policy.metric, policy.mode = resolve_metric("lr_policy", members.metric or metric, own_mode, names, modes, sets)
    return Monitor(metric, mode, settings.early_stop.patience)


def resolve_metric(
    key: str, metric: str, mode: str | None, names: list[str], modes: dict[str, str], sets: Sequence[str] = ()
) -> tuple[str, str]:
    """`names` and `modes` are the task's, which knows nothing of the named `sets`."""
    name, metric = set_and_metric(metric, sets)
    if names and metric not in names:
        where = f"{_WHERE} Its sets are {', '.join(sets)}." if sets else _WHERE
        raise ConfigError(f'{key}.metric: validation gives no "{metric}". {suggestion(metric, names)}\n{where}')
    mode = mode or modes.get(metric) or guess_mode(metric)
    if mode is None:
        raise ConfigError(f'{key}.mode: is a lower or a higher "{metric}" better? Set it to min or max.')
    return on_set(name, metric), mode
