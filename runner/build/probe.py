"""Trying the model on one batch before training: its summary, its metrics' names and its memory layout."""

import logging
from typing import Any

import torch
from torch import nn

from runner.build.experiment import Subject
from runner.config.metrics import guess_mode
from runner.engine.evaluation import named, new_evaluator
from runner.engine.monitor import Monitor
from runner.errors import ConfigError, suggestion
from runner.layer_summary import Summary, parameters_only, summarise, untouched
from runner.loader.source import to_device

log = logging.getLogger(__name__)


class Probe:
    def __init__(self, subject: Subject, batch_size: int, device: torch.device) -> None:
        self.subject, self.model = subject, subject.model
        self.batch_size, self.device = batch_size, device
        self._sample: tuple[Any, int] | None = None

    @property
    def sample(self) -> tuple[Any, int]:
        if self._sample is None:
            batch, samples = self.subject.sample(self.batch_size)
            self._sample = to_device(batch, self.device), samples
        return self._sample

    def run(self) -> Any:
        evaluator = new_evaluator(self.subject.task)
        evaluator.update(self.model, *self.sample)
        return evaluator

    def summary(self) -> Summary:
        try:
            return summarise(self.model, self.run, *self.sample)
        except ConfigError:
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            return parameters_only(self.model, f"No shapes or sizes: the model could not be traced ({reason})")

    def model_inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The arguments that the task calls the model with; None if it calls only its parts."""
        calls = []
        hook = self.model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
        try:
            with untouched(self.model):
                self.run()
        finally:
            hook.remove()
        return calls[0] if calls else None

    def metric_names(self) -> list[str]:
        def measure() -> list[str]:
            with untouched(self.model):
                evaluator = self.run()
                return list(named(evaluator.compute([evaluator.state()])))

        declared = getattr(self.subject.task, "metric_modes", None)
        return list(declared or self.subject.facts.remember("metric_names", measure))

    def suits_channels_last(self, precision: str) -> bool:
        """Convolutions are faster so on a CPU and in half precision on a GPU, if the model can take it."""
        wins = self.device.type == "cpu" or (self.device.type == "cuda" and precision != "fp32")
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


def make_monitor(subject: Subject, policy: Any, probe: Probe) -> Monitor | None:
    """The run's monitor. A policy that follows a metric is told which, unless it names its own."""
    settings = subject.settings
    if subject.val is None:
        for key, wanted in (
            ("monitor.metric", settings.monitor.metric),
            ("early_stop.patience", settings.early_stop.patience),
            ("trainer.val_every_steps", settings.trainer.val_every_steps),
            ("lr_policy", hasattr(policy, "observe")),
        ):
            if wanted:
                raise ConfigError(f"{key} needs validation, and data.val is not set. Add a validation set.")
        return None
    names, modes = probe.metric_names(), getattr(subject.task, "metric_modes", {})
    default = next(iter(modes), "val/loss" if "val/loss" in names else names[0])
    metric, mode = resolve_metric("monitor", settings.monitor.metric or default, settings.monitor.mode, names, modes)
    if hasattr(policy, "observe") and hasattr(policy, "metric"):
        own_mode = getattr(policy, "mode", None) or (mode if policy.metric in (None, metric) else None)
        policy.metric, policy.mode = resolve_metric("lr_policy", policy.metric or metric, own_mode, names, modes)
    return Monitor(metric, mode, settings.early_stop.patience)


def resolve_metric(key: str, metric: str, mode: str | None, names: list[str], modes: dict[str, str]) -> tuple[str, str]:
    if metric not in names:
        raise ConfigError(f'{key}.metric: validation gives no "{metric}". {suggestion(metric, names)}')
    mode = mode or modes.get(metric) or guess_mode(metric)
    if mode is None:
        raise ConfigError(f'{key}.mode: is a lower or a higher "{metric}" better? Set it to min or max.')
    return metric, mode
