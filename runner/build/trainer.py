"""Putting an experiment on its device and wiring the loop around it."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.build.components import blamed, build
from runner.build.experiment import Experiment, Subject
from runner.build.probe import Probe
from runner.config.settings import SECTIONS, Settings
from runner.distributed import Group
from runner.engine.callbacks import Callbacks, Run
from runner.engine.checkpoint_files import snapshot
from runner.engine.checkpoints import Checkpoints
from runner.engine.ema import Ema
from runner.engine.evaluation import Validator
from runner.engine.loop import Trainer
from runner.engine.monitor import Monitor
from runner.engine.parallel import Local, Replicated, Sharded
from runner.engine.profiler import Profiler
from runner.engine.step import TrainStep
from runner.engine.unit import Unit
from runner.errors import ConfigError, RunError
from runner.loader.order import Order
from runner.loader.source import Loader, Source
from runner.optim.optimizer import OptimizerState, make_optimizer
from runner.optim.schedule import Schedule
from runner.run_dir import RunDir
from runner.stats.reporter import RunInfo, Tracker
from runner.stats.training import TrainingStats

log = logging.getLogger(__name__)


def pass_size(subject: Subject, ranks: int) -> int:
    """The samples in one forward pass of one rank."""
    return math.ceil(subject.settings.loader.batch_size / (ranks * subject.settings.trainer.accumulate))


def place(subject: Subject, group: Group, sharded: bool = False) -> Probe:
    """Move the model to its device and layout. One that is to be sharded stays on the host until then."""
    trainer = subject.settings.trainer
    device = torch.device("cpu") if sharded else group.device
    subject.model.to(device)
    if isinstance(subject.task, nn.Module):
        subject.task.to(device)
    probe = Probe(subject, pass_size(subject, group.size), device)
    channels_last = trainer.channels_last
    if channels_last == "auto":
        suits = f"channels_last/{device.type}/{trainer.precision}"
        channels_last = not sharded and subject.facts.remember(
            suits, lambda: probe.suits_channels_last(trainer.precision)
        )
    if channels_last:
        subject.model.to(memory_format=torch.channels_last)
    return probe


def build_parallel(experiment: Experiment, group: Group) -> Local:
    trainer = experiment.settings.trainer
    if trainer.sync_batch_norm and group.size > 1:
        experiment.model = nn.SyncBatchNorm.convert_sync_batchnorm(experiment.model)
    unit = Unit(experiment.model, experiment.task)
    if group.size == 1:
        return Local(unit)
    if trainer.parallel == "ddp":
        return Replicated(unit, trainer.find_unused_parameters)
    if isinstance(experiment.task, nn.Module):
        experiment.task.to(group.device)
    return Sharded(unit, group)


def build_trainer(
    experiment: Experiment, parallel: Local, monitor: Monitor | None, group: Group, directory: RunDir
) -> Trainer:
    config, settings, model = experiment.config, experiment.settings, experiment.model
    with blamed("optimizer", config["optimizer"]):
        optimizer = make_optimizer(experiment.optimizer, experiment.groups, model)
    train_step = _build_step(settings, parallel, optimizer, group)
    if train_step.uses_closure and train_step.scaler:
        raise ConfigError(f"trainer.precision: {type(optimizer).__name__} cannot scale its loss. Use bf16 or fp32.")
    run = Run(model, optimizer, experiment.clock, group, directory.path)
    stats = TrainingStats(experiment.clock.total_steps, settings.log.window, group)
    ema = None if settings.ema.decay is None else Ema(model, settings.ema.decay)
    nodes = {name: node for name, node in config["callbacks"].items() if node is not None}
    callbacks = {name: build(f"callbacks.{name}", node, experiment.facts) for name, node in nodes.items()}
    users = {"task": experiment.task, "lr_policy": experiment.policy}
    users |= {f"callbacks.{name}": callback for name, callback in callbacks.items()}
    parts = {"run": run, "stats": stats, "optimizer": OptimizerState(optimizer, model), "monitor": monitor}
    parts |= {"ema": ema, "scaler": train_step.scaler} | _stateful(users)
    if settings.trainer.profile:
        callbacks["trainer.profile"] = Profiler()
    loader = settings.loader
    order = Order(
        len(experiment.train),
        loader.batch_size,
        settings.seed,
        loader.shuffle,
        loader.drop_last,
        group.rank,
        group.size,
        settings.trainer.accumulate,
    )
    return Trainer(
        settings=settings,
        run=run,
        schedule=Schedule(experiment.policy, experiment.groups, experiment.stages, model, optimizer),
        loader=build_loader(experiment, Source(experiment.train, order, experiment.collate, experiment.augment), group),
        train_step=train_step,
        stats=stats,
        validator=None if experiment.val is None else build_validator(experiment, parallel.unit, group),
        monitor=monitor,
        ema=ema,
        checkpoints=Checkpoints(directory, settings.checkpoint, group, model, _present(parts)),
        callbacks=Callbacks(callbacks),
    )


def build_validator(subject: Subject, unit: Unit, group: Group, size: int | None = None) -> Validator:
    settings = subject.settings
    size = settings.loader.val_batch_size or size or pass_size(subject, group.size)
    order = Order(len(subject.val), size * group.size, settings.seed, False, rank=group.rank, ranks=group.size)
    loader = build_loader(subject, Source(subject.val, order, subject.collate, repeats=True), group)
    return Validator(
        unit, subject.task, loader, order.steps_per_epoch, group, settings.seed, settings.trainer.precision
    )


def loader_node(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config["loader"].items() if name not in SECTIONS["loader"]}


def build_loader(subject: Subject, source: Source, group: Group) -> Loader:
    workers = subject.settings.loader.num_workers
    arguments = (source, group.device, None if workers == "auto" else workers)
    return build("loader", loader_node(subject.config), {}, *arguments)


def build_tracker(config: dict[str, Any], directory: Path, start: int) -> Tracker:
    if config["logger"].get("_target_") is None:
        return Tracker()
    return Tracker(build("logger", config["logger"], {"run": RunInfo(directory, config, start)}))


def _build_step(settings: Settings, parallel: Local, optimizer: Any, group: Group) -> TrainStep:
    trainer = settings.trainer
    arguments = (parallel, optimizer, group, settings.seed, trainer.precision, trainer.clip_grad_norm)
    if not trainer.compile:
        return TrainStep(*arguments)
    from runner.engine.compiled import CompiledStep

    return CompiledStep(*arguments, batch_size=settings.loader.batch_size, accumulate=trainer.accumulate)


def _stateful(components: dict[str, Any]) -> dict[str, Any]:
    """Those of the user's components that have a memory, checked now rather than at the first save."""
    found = {key: component for key, component in components.items() if hasattr(component, "state_dict")}
    for key, component in found.items():
        if not hasattr(component, "load_state_dict"):
            raise ConfigError(f"{key} has state_dict() but no load_state_dict(), so it could not resume. Add it.")
        try:
            snapshot(component.state_dict(), key)
        except RunError as error:
            raise ConfigError(str(error)) from error
    return found


def _present(parts: dict[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in parts.items() if part is not None}
