"""The released ways to build a run: from a config dict, and with `subject` and `unit` as the names of arguments."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.assembly import placing, trainer
from runner.assembly.assemble import scheduled
from runner.assembly.blueprint import Config, Part, bind_optimizer, optimizer_node, read_blueprint
from runner.assembly.data.facts import Facts
from runner.assembly.data.sampling import order_data
from runner.assembly.experiment import Components, Experiment, create, make_dataset, make_policy, prepare_model
from runner.assembly.preflight import checked
from runner.assembly.trainer import make_tracker
from runner.assembly.trials import probe as trials
from runner.config.clock import Clock
from runner.engine.validation.monitor import Monitor
from runner.engine.validation.named_sets import NamedSets
from runner.engine.validation.validator import Validator
from runner.loader.source import Source
from runner.optim.values import Values
from runner.parallel.group import Group
from runner.protocols import Loader, Policy
from runner.stats.reporter import RunInfo, Tracker
from runner.tasks.task_module import TaskModule


def build_subject(config: Config, known: Mapping[str, Any], splits: tuple[str, ...]) -> Components:
    components = create(read_blueprint(config), known, sorted(splits))
    prepare_model(components)
    return components


def build_experiment(config: Config, known: Mapping[str, Any] | None = None) -> Experiment:
    components = build_subject(config, known or {}, ("train", "val"))
    if components.blueprint.augment and not known:
        components.blueprint.augment.check(components.train[0])
    return scheduled(components, *order_data(components), Values())


def build_dataset(key: str, node: Any, facts: Facts, *first: Any, model: nn.Module | None = None) -> Any:
    return make_dataset(Part(key, node, {}), facts, *first, model=model)


def build_policy(config: Config, clock: Clock) -> Policy:
    return make_policy(Part("lr_policy", config["lr_policy"], {}), config["optimizer"].get("lr"), clock)


def optimizer_factory(config: Config) -> "partial[Any]":
    return bind_optimizer(optimizer_node(config))


def check_components(config: Config) -> None:
    checked(read_blueprint(config))


def build_tracker(config: Config, directory: Path, start: int) -> Tracker:
    logger = None if config["logger"].get("_target_") is None else Part("logger", config["logger"], {})
    return make_tracker(logger, RunInfo(directory, config, start))


class Probe(trials.Probe):
    def __init__(self, subject: Components, batch_size: int, device: torch.device) -> None:
        super().__init__(subject, batch_size, device)


def make_monitor(subject: Components, policy: Policy, probe: trials.Probe) -> Monitor | None:
    return trials.make_monitor(subject, policy, probe)


def pass_size(subject: Components, ranks: int) -> int:
    return placing.pass_size(subject, ranks)


def place(subject: Components, group: Group, sharded: bool = False) -> trials.Probe:
    return placing.place(subject, group, sharded)


def build_validator(
    subject: Components, unit: TaskModule, group: Group, size: int | None = None
) -> Validator | NamedSets:
    return trainer.build_validator(subject, unit, group, size)


def build_loader(subject: Components, source: Source, group: Group) -> Loader:
    return trainer.build_loader(subject, source, group)
