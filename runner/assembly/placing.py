"""Putting a model on its device, and spreading it over the ranks."""

import math
from collections.abc import Sequence

import torch

from runner.assembly.experiment import Components, Experiment
from runner.assembly.trials.probe import Probe
from runner.parallel.averaged import Averaged
from runner.parallel.group import Group
from runner.parallel.wrappers import Local, Replicated, Sharded
from runner.system.devices import device_of
from runner.tasks.task_module import TaskModule

REDUCES_EACH_PASS = "fsdp_reduces_each_pass"  # a fact, which runs of earlier releases lack


def pass_size(components: Components, ranks: int, batch_size: int | None = None) -> int:
    """The samples in one forward pass of one rank: of a batch of that size, or else of the config's largest."""
    trainer, largest = components.settings.trainer, max(components.settings.loader.sizes.values())
    return math.ceil((batch_size or largest) / (trainer.slices or ranks * trainer.passes))


def trial_size(components: Components, ranks: int, deferred: bool = False) -> int:
    """The samples of a trial batch. `deferred`: the model is meant for FSDP, and runs unsharded on the CPU."""
    if components.settings.trainer.accumulate == "auto":
        return 1
    return min(2, pass_size(components, ranks)) if deferred else pass_size(components, ranks)


def place(components: Components, group: Group, sharded: bool = False) -> Probe:
    """Move the model to its device and layout. One that is to be sharded stays where it is until then."""
    trainer = components.settings.trainer
    device = device_of(components.model) if sharded else group.device
    components.model.to(device)
    components.bound_task.to(device)
    probe = Probe(components, trial_size(components, group.size, sharded), device)
    channels_last = trainer.channels_last
    if channels_last == "auto":
        suits = f"channels_last/{device.type}/{trainer.precision}"
        channels_last = not sharded and components.facts.remember(
            suits, lambda: probe.suits_channels_last(trainer.precision)
        )
    if channels_last:
        components.model.to(memory_format=torch.channels_last)
    return probe


def build_parallel(experiment: Experiment, group: Group, layers: Sequence[str] = ()) -> Local:
    trainer = experiment.settings.trainer
    task_module = TaskModule(experiment.model, experiment.bound_task)
    if group.size == 1 or trainer.slices:
        return Local(task_module)
    if trainer.accumulate == "auto":
        return Averaged(task_module, group, trainer.find_unused_parameters)
    if trainer.parallel == "ddp":
        return Replicated(task_module, trainer.find_unused_parameters)
    experiment.bound_task.to(group.device)
    return Sharded(task_module, group, layers, experiment.facts.get(REDUCES_EACH_PASS, False))
