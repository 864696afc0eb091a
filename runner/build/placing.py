"""Putting a model on its device, and spreading it over the ranks."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from runner.build.experiment import Experiment, Subject
from runner.build.probe import Probe
from runner.distributed import Group
from runner.engine.averaged import Averaged
from runner.engine.parallel import Local, Replicated, Sharded
from runner.engine.unit import Unit


def pass_size(subject: Subject, ranks: int) -> int:
    """The samples in one forward pass of one rank."""
    trainer = subject.settings.trainer
    return math.ceil(subject.settings.loader.batch_size / (trainer.slices or ranks * trainer.passes))


def place(subject: Subject, group: Group, sharded: bool = False) -> Probe:
    """Move the model to its device and layout. One that is to be sharded stays on the host until then."""
    trainer = subject.settings.trainer
    device = torch.device("cpu") if sharded else group.device
    subject.model.to(device)
    if isinstance(subject.task, nn.Module):
        subject.task.to(device)
    probe = Probe(subject, 1 if trainer.accumulate == "auto" else pass_size(subject, group.size), device)
    channels_last = trainer.channels_last
    if channels_last == "auto":
        suits = f"channels_last/{device.type}/{trainer.precision}"
        channels_last = not sharded and subject.facts.remember(
            suits, lambda: probe.suits_channels_last(trainer.precision)
        )
    if channels_last:
        subject.model.to(memory_format=torch.channels_last)
    return probe


def build_parallel(experiment: Experiment, group: Group, layers: Sequence[str] = ()) -> Local:
    trainer = experiment.settings.trainer
    unit = Unit(experiment.model, experiment.bound_task)
    if group.size == 1 or trainer.slices:
        return Local(unit)
    if trainer.accumulate == "auto":
        return Averaged(unit, group, trainer.find_unused_parameters)
    if trainer.parallel == "ddp":
        return Replicated(unit, trainer.find_unused_parameters)
    if isinstance(experiment.task, nn.Module):
        experiment.task.to(group.device)
    return Sharded(unit, group, layers)
