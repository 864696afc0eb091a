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
from runner.system.devices import device_of

REDUCES_EACH_PASS = "fsdp_reduces_each_pass"  # a fact, which runs of earlier releases lack


def pass_size(subject: Subject, ranks: int) -> int:
    """The samples in one forward pass of one rank."""
    trainer = subject.settings.trainer
    return math.ceil(subject.settings.loader.batch_size / (trainer.slices or ranks * trainer.passes))


def trial_size(subject: Subject, ranks: int, in_pieces: bool = False) -> int:
    """The samples of a trial batch. `in_pieces`: the model is FSDP's, and is run on the host without being sharded."""
    if subject.settings.trainer.accumulate == "auto":
        return 1
    return min(2, pass_size(subject, ranks)) if in_pieces else pass_size(subject, ranks)


def place(subject: Subject, group: Group, sharded: bool = False) -> Probe:
    """Move the model to its device and layout. One that is to be sharded stays where it is until then."""
    trainer = subject.settings.trainer
    device = device_of(subject.model) if sharded else group.device
    subject.model.to(device)
    if isinstance(subject.task, nn.Module):
        subject.task.to(device)
    probe = Probe(subject, trial_size(subject, group.size, sharded), device)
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
    return Sharded(unit, group, layers, experiment.facts.get(REDUCES_EACH_PASS, False))
