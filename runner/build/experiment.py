"""The objects that a config describes, before any device is involved. `plan` shows these; training runs them."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import IterableDataset

from runner.build.components import blamed, build, build_callable, factory, locate
from runner.build.facts import Facts
from runner.clock import Clock
from runner.config.checks import NonNegative, check_value, read_as
from runner.config.settings import Settings, read_settings
from runner.engine.evaluation import new_evaluator
from runner.engine.fold import Fold
from runner.engine.protocols import Task
from runner.errors import ConfigError
from runner.layer_summary import untouched
from runner.loader.augment import Augment
from runner.loader.order import Order
from runner.loader.source import Source
from runner.optim.freezer import Stage
from runner.optim.lr_multiplier import ParameterGroup, spare_from_decay
from runner.optim.schedule import Policy, rate_at
from runner.seeding import seed_everything

log = logging.getLogger(__name__)
Config = dict[str, Any]


@dataclass
class Subject:
    """A model with its task and its data. A stored run has no training set, and maybe no validation set."""

    config: Config
    settings: Settings
    task: Any
    model: nn.Module
    facts: Facts
    train: Any
    val: Any
    collate: Callable[[list[Any]], Any] | None

    def sample(self, size: int) -> tuple[Any, int]:
        """A batch of up to `size` samples, from the validation set if there is one, and its length."""
        dataset = self.train if self.val is None else self.val
        order = Order(len(dataset), size, self.settings.seed, shuffle=False)
        return Source(dataset, order, self.collate)[0].parts[0]

    def folds(self) -> list[Fold]:
        return list(self.task.folds()) if hasattr(self.task, "folds") else []


@dataclass
class Experiment(Subject):
    augment: Augment
    clock: Clock
    policy: Policy
    groups: list[ParameterGroup]
    stages: list[Stage]
    optimizer: "partial[Any]"


def build_experiment(config: Config, known: Mapping[str, Any] | None = None) -> Experiment:
    """`known` are the facts of a run that is being resumed."""
    subject = build_subject(config, known or {}, splits=("train", "val"))
    settings, model = subject.settings, subject.model
    augment = read_as("data.augment", Augment, config["data"].get("augment") or {})
    if augment and not known:
        augment.check(subject.train[0])
    clock = make_clock(settings, len(subject.train))
    policy = build_policy(config, clock)
    for concern in getattr(policy, "concerns", list)():
        log.warning(concern)
    groups = build("lr_multiplier", config["lr_multiplier"], {"clock": clock})(model)
    if config["optimizer"].get("no_decay"):
        groups = spare_from_decay(groups, model)
    stages = build("freezer", config["freezer"], {"clock": clock})(model)
    return Experiment(
        **vars(subject),
        augment=augment,
        clock=clock,
        policy=policy,
        groups=groups,
        stages=stages,
        optimizer=optimizer_factory(config),
    )


def build_subject(config: Config, known: Mapping[str, Any], splits: tuple[str, ...]) -> Subject:
    settings = read_settings(config)
    seed_everything(settings.seed)
    task: Task = build_callable("task", config["task"])
    if isinstance(task, nn.Module) and any(p.requires_grad for p in task.parameters()):
        raise ConfigError("task has trainable parameters, which nothing would update. Put them in the model.")
    facts = Facts({"target_kind": getattr(task, "target_kind", None), **known})
    train = val = None
    if "train" in splits:
        train = build_dataset("data.train", config["data"].get("train"), facts)
        facts.learn_from(train)
    if "val" in splits and config["data"].get("val") is not None:
        val = build_dataset("data.val", config["data"]["val"], facts)
    if hasattr(task, "check_data"):
        task.check_data(facts)

    make_model = factory("model", config["model"], facts)
    seed_everything(settings.seed)
    with blamed("model", config["model"]):
        model = make_model()
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model: {config['model']['_target_']} gives a {type(model).__name__}, not an nn.Module.")
    for dataset in (train, val):
        adapt(dataset, model)
    subject = Subject(config, settings, task, model, facts, train, val, _collate(config, task))
    if any(map(is_lazy, model.parameters())) and (train is not None or val is not None):
        with untouched(model):
            new_evaluator(task).update(model, *subject.sample(2))
    if hasattr(task, "prepare"):
        task.prepare(model, facts)
    return subject


def build_dataset(key: str, node: Any, facts: Facts, *first: Any, model: nn.Module | None = None) -> Any:
    dataset = build(key, node, facts, *first)
    if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, m) for m in ("__len__", "__getitem__")):
        kind = "an IterableDataset" if isinstance(dataset, IterableDataset) else "not indexable"
        raise ConfigError(
            f"{key}: {type(dataset).__name__} is {kind}. Exact resume and equal batches on any number of ranks "
            "rest on reading samples by index, so give it __len__ and __getitem__."
        )
    if len(dataset) == 0:
        raise ConfigError(f"{key}: {type(dataset).__name__} is empty. Check its files and its split.")
    adapt(dataset, model)
    return dataset


def adapt(dataset: Any, model: Any) -> None:
    """Let a data set of images prepare them as the model's weights expect."""
    if hasattr(dataset, "use_preprocessing") and hasattr(model, "preprocessing"):
        dataset.use_preprocessing(model.preprocessing)


def make_clock(settings: Settings, samples: int) -> Clock:
    loader = settings.loader
    steps = Order(samples, loader.batch_size, drop_last=loader.drop_last).steps_per_epoch
    if steps == 0:
        raise ConfigError(
            f"loader.batch_size: {loader.batch_size} is more than the {samples} training samples, "
            "so loader.drop_last leaves no batch. Lower it, or set loader.drop_last=false."
        )
    return Clock(settings.trainer.max_steps or settings.trainer.epochs * steps, steps)


def build_policy(config: Config, clock: Clock) -> Policy:
    auto = {"clock": clock, **vars(clock), "lr": config["optimizer"].get("lr")}
    policy = build_callable("lr_policy", config["lr_policy"], auto)
    with blamed("lr_policy", config["lr_policy"]):
        for step in (0, clock.total_steps - 1):
            rate_at(policy, step)
    return policy


def optimizer_factory(config: Config) -> "partial[Any]":
    node = dict(config["optimizer"])
    check_value("optimizer.no_decay", node.pop("no_decay", False), bool)
    for name, value in node.items():
        if name in ("lr", "momentum", "weight_decay", "eps") and value is not None:
            check_value(f"optimizer.{name}", value, NonNegative if name != "eps" else float | list[Any])
    return factory("optimizer", node, supplied=1)


def _collate(config: Config, task: Any) -> Callable[[list[Any]], Any] | None:
    node = config["data"].get("collate")
    if node is None:
        return getattr(task, "collate", None)
    return locate("data.collate", node) if isinstance(node, str) else build_callable("data.collate", node)
