"""`configure_optimizers`: the module's optimizer, and its schedulers as the run's rate policy."""

import warnings
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from runner.config.clock import Clock
from runner.errors import ConfigError, RunError, suggestion
from runner.lightning.logged import mean_over_ranks
from runner.lightning.traces import without_trace
from runner.lightning.trainer import Trainer
from runner.system.devices import CPU
from runner.system.seeding import random_state_kept

_WHERE = "model: configure_optimizers"
_PLAIN = (bool, int, float)


@dataclass
class SchedulerConfig:
    """Lightning's keys for a scheduler."""

    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None
    strict: bool = True
    reduce_on_plateau: bool = False
    name: str | None = None


def configure(trainer: Trainer, with_schedulers: bool, model: nn.Module) -> Optimizer:
    """The module's optimizer. The trainer keeps it, and its schedulers unless the config has its own policy."""
    optimizer, configs = _read(trainer.call("configure_optimizers"))
    trainer.first_rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:  # A new scheduler has acted already, and a warm-up may have set them to 0.
        group["lr"] = group.get("max_lr") or group.get("initial_lr") or group["lr"]
    trainer.optimizers, trainer.lr_scheduler_configs = [optimizer], configs if with_schedulers else []
    return optimizer


class Schedulers:
    """The schedulers set the optimizer's groups themselves, so each group has the rate that it has in Lightning.

    A resume steps new schedulers through the run so far. They then follow a changed length, and need not be storable.
    """

    def __init__(self, trainer: Trainer, clock: Clock) -> None:
        self.trainer, self.clock = trainer, clock
        self.done = 0  # the steps that the schedulers have followed
        self.used: list[float] = []  # the groups' rates in the last of those
        self.observed: list[tuple[int, int, float]] = []  # the step, the scheduler's number and the metric's value
        self.first: list[dict[str, Any]] = []  # each group's options before the first step
        self.planned = self._plan()

    def __call__(self, step: int) -> float:
        """The first group's rate. For a step other than the next, it is that of a run with no plateau."""
        is_next = self.first and step == self.done
        return float(self._groups[0]["lr"]) if is_next else self.planned[min(step, len(self.planned) - 1)]

    def group_rates(self, step: int) -> list[float]:
        """Of the next step, or else of the latest, whose log line a resume may still owe."""
        return self.used if step == self.done - 1 else [float(group["lr"]) for group in self._groups]

    def start(self) -> None:
        """The trainer now has the optimizer that will train."""
        self._set_options([{"lr": rate} for rate in self.trainer.first_rates])
        self.first = self._options()

    @property
    def follow_a_metric(self) -> bool:
        return any(config.reduce_on_plateau for config in self.trainer.lr_scheduler_configs)

    def advance(self, done: int) -> None:
        """Step the schedulers that are due after so many steps, but for those that follow a metric."""
        self.done, self.used = done, self.group_rates(self.done)
        for config in self.trainer.lr_scheduler_configs:
            if not config.reduce_on_plateau and done <= self.clock.total_steps and self._is_due(config):
                self._step(config)

    def follow_metrics(self, interval: str) -> None:
        trainer = self.trainer
        for number, config in enumerate(trainer.lr_scheduler_configs):
            if not (config.reduce_on_plateau and config.interval == interval and self._is_due(config)):
                continue
            if config.monitor in trainer.callback_metrics:
                value = mean_over_ranks(trainer.callback_metrics[config.monitor], trainer.group)
                self.observed.append((self.done, number, value))
                self._step(config, value)
            elif config.strict:
                raise RunError(
                    f'{_WHERE}: {type(config.scheduler).__name__} monitors "{config.monitor}", which the module has '
                    f"not logged by step {self.done}. {suggestion(str(config.monitor), trainer.callback_metrics)}"
                )

    def state_dict(self) -> dict[str, Any]:
        # What the module's own code may have changed beside the schedulers.
        counters = [
            {name: value for name, value in vars(config.scheduler).items() if type(value) in _PLAIN}
            for config in self.trainer.lr_scheduler_configs
        ]
        changed = {"groups": self._options(), "used": self.used, "counters": counters, "length": self.clock.total_steps}
        return {"done": self.done, "observed": self.observed, **changed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        configs, observed = self.trainer.lr_scheduler_configs, list(state["observed"])
        self._set_options(self.first)
        self.observed, waiting = observed, observed[::-1]
        with without_trace(self.trainer.lightning_module), warnings.catch_warnings(action="ignore"):
            for done in range(1, state["done"] + 1):
                self._replay(done)
                while waiting and waiting[-1][0] == done:
                    _, number, value = waiting.pop()
                    self._step(configs[number], value)
        self.trainer.at, self.trainer.updates, self.used = None, None, state["used"]
        if state["length"] == self.clock.total_steps or not configs:
            self._set_options(state["groups"])
            for config, counters in zip(configs, state["counters"], strict=False):
                vars(config.scheduler).update(counters)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self.trainer.optimizers[0].param_groups

    def _options(self) -> list[dict[str, Any]]:
        names = ("lr", "momentum", "betas", "weight_decay")
        return [{name: group[name] for name in names if name in group} for group in self._groups]

    def _set_options(self, options: list[dict[str, Any]]) -> None:
        for group, own in zip(self._groups, options, strict=False):
            group.update(own)

    def _plan(self) -> "array[float]":
        """The rate of each step, from an optimizer that is thrown away."""
        trainer, module, rates = self.trainer, self.trainer.lightning_module, array("d")
        kept = trainer.optimizers, trainer.lr_scheduler_configs, trainer.first_rates
        try:
            with without_trace(module), random_state_kept(CPU), warnings.catch_warnings(action="ignore"):
                configure(trainer, True, module)
                self.start()
                for done in range(self.clock.total_steps if trainer.lr_scheduler_configs else 1):
                    if done:
                        self._replay(done)
                    rates.append(float(self._groups[0]["lr"]))
        finally:
            trainer.optimizers, trainer.lr_scheduler_configs, trainer.first_rates = kept
            self.done, self.first, trainer.at, trainer.updates = 0, [], None, None
        return rates

    def _replay(self, done: int) -> None:
        self.trainer.at, self.trainer.updates = done - 1, done
        self.advance(done)

    def _is_due(self, config: SchedulerConfig) -> bool:
        epoch, index = divmod(self.done - 1, self.clock.steps_per_epoch)
        if config.interval == "step":  # Lightning counts these from the start of each epoch.
            return (index + 1) % config.frequency == 0
        return index + 1 == self.clock.steps_per_epoch and (epoch + 1) % config.frequency == 0

    def _step(self, config: SchedulerConfig, *metric: float) -> None:
        # A fused or skipped update does not pass through `optimizer.step`, and the scheduler would warn of that.
        vars(self.trainer.optimizers[0])["_opt_called"] = True
        if self.trainer.has("lr_scheduler_step"):
            self.trainer.call("lr_scheduler_step", config.scheduler, metric[0] if metric else None)
        else:
            config.scheduler.step(*metric)


def _read(given: Any) -> tuple[Optimizer, list[SchedulerConfig]]:
    """From any of the forms that `configure_optimizers` may return."""
    entries = list(given) if isinstance(given, list | tuple) else [given]
    if len(entries) == 2 and isinstance(entries[0], list | tuple):
        optimizers, monitor = list(entries[0]), None
        schedulers = list(entries[1]) if isinstance(entries[1], list | tuple) else [entries[1]]
    else:
        entries = [entry if isinstance(entry, Mapping) else {"optimizer": entry} for entry in entries]
        optimizers = [entry.get("optimizer") for entry in entries]
        schedulers = [entry["lr_scheduler"] for entry in entries if entry.get("lr_scheduler") is not None]
        monitor = entries[0].get("monitor") if entries else None
    if not (optimizers and all(isinstance(optimizer, Optimizer) for optimizer in optimizers)):
        raise ConfigError(
            f"{_WHERE} must return an optimizer, a dict with one, or a list of optimizers and a list of schedulers. "
            "Or choose one in the config, as with optimizer=adamw."
        )
    if len(optimizers) > 1:
        raise ConfigError(
            f"{_WHERE} returns {len(optimizers)} optimizers, and task=lightning takes one. Give one optimizer several "
            "parameter groups, or use `updates` with a task for each."
        )
    return optimizers[0], [_config(scheduler, monitor) for scheduler in schedulers]


def _config(given: Any, monitor: str | None) -> SchedulerConfig:
    options = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    known = [field.name for field in fields(SchedulerConfig)]
    for name in (name for name in options if name not in known):
        raise ConfigError(f'{_WHERE}: a scheduler has no key "{name}". {suggestion(name, known)}')
    if options.get("scheduler") is None:
        raise ConfigError(f'{_WHERE}: the dict of a scheduler needs the key "scheduler".')
    options.setdefault("monitor", monitor)
    options.setdefault("reduce_on_plateau", isinstance(options["scheduler"], ReduceLROnPlateau))
    config = SchedulerConfig(**options)
    if config.interval not in ("step", "epoch"):
        raise ConfigError(f'{_WHERE}: the interval of a scheduler is "step" or "epoch", not {config.interval!r}.')
    if config.reduce_on_plateau and config.monitor is None:
        raise ConfigError(f'{_WHERE}: {type(config.scheduler).__name__} needs a "monitor", the name of a logged value.')
    return config
