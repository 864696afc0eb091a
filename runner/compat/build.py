"""Building from a config dict, which a `Blueprint` now stands between."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from runner.build.blueprint import Config, Part, bind_optimizer, read_blueprint
from runner.build.experiment import Experiment, Subject, complete, create, make_dataset, make_policy, scheduled
from runner.build.facts import Facts
from runner.build.preflight import checked
from runner.build.sampling import order_data
from runner.build.trainer import make_tracker
from runner.clock import Clock
from runner.protocols import Policy
from runner.stats.reporter import RunInfo, Tracker


def build_subject(config: Config, known: Mapping[str, Any], splits: tuple[str, ...]) -> Subject:
    subject = create(read_blueprint(config), known, sorted(splits))
    complete(subject)
    return subject


def build_experiment(config: Config, known: Mapping[str, Any] | None = None) -> Experiment:
    subject = build_subject(config, known or {}, ("train", "val"))
    if subject.blueprint.augment and not known:
        subject.blueprint.augment.check(subject.train[0])
    return scheduled(subject, order_data(subject))


def build_dataset(key: str, node: Any, facts: Facts, *first: Any, model: nn.Module | None = None) -> Any:
    return make_dataset(Part(key, node, {}), facts, *first, model=model)


def build_policy(config: Config, clock: Clock) -> Policy:
    return make_policy(Part("lr_policy", config["lr_policy"], {}), config["optimizer"].get("lr"), clock)


def optimizer_factory(config: Config) -> "partial[Any]":
    return bind_optimizer(config["optimizer"])


def check_components(config: Config) -> None:
    checked(read_blueprint(config))


def build_tracker(config: Config, directory: Path, start: int) -> Tracker:
    logger = None if config["logger"].get("_target_") is None else Part("logger", config["logger"], {})
    return make_tracker(logger, RunInfo(directory, config, start))
