"""All that a run is made of, ready to be made: each part from its config node, or as an object given from Python."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from torch.optim import Optimizer

from runner.assembly import instantiate
from runner.assembly.data.reader_keys import with_reader_keys
from runner.config.checks import NonNegative, check_value, read_as
from runner.config.names import builtin_value, is_own, read_settings
from runner.config.python_objects import GIVEN, argument_for
from runner.config.settings import SECTIONS, Settings
from runner.errors import ConfigError
from runner.lightning.kinds import TASK
from runner.loader.augment import Augment

Config = dict[str, Any]
Auto = Mapping[str, Any]  # the values for arguments that are left as `auto`


@dataclass(frozen=True)
class Part:
    """One component before it is made: its config node, or a note that it is among the `objects` given from Python."""

    key: str
    node: Any
    objects: Mapping[str, object]

    @property
    def is_given(self) -> bool:
        return isinstance(self.node, dict) and GIVEN in self.node

    @property
    def name(self) -> str:
        return self.node[GIVEN if self.is_given else "_target_"]

    @property
    def target(self) -> str | None:
        return self.node.get("_target_") if isinstance(self.node, dict) else None

    def with_arguments(self, **arguments: object) -> Self:
        return replace(self, node=self.node | arguments)

    def check_callable(self) -> None:
        self.check(instantiate.takes_call_arguments(self.key, self.node))

    def check(self, supplied: int = 0) -> None:
        if self.is_given:
            self._object()
        else:
            instantiate.check(self.key, self.node, supplied=supplied)

    def make(self, auto: Auto | None = None, *first: object) -> Any:
        return self._object() if self.is_given else instantiate.build(self.key, self.node, auto, *first)

    def maker(self, auto: Auto | None = None) -> Callable[[], Any]:
        """A function that makes it. `auto` is filled in now, since that may read data and draw random numbers."""
        return self._object if self.is_given else instantiate.factory(self.key, self.node, auto)

    def make_callable(self, auto: Auto | None = None) -> Any:
        if self.is_given:
            return self._object()
        if isinstance(self.node, str):
            return instantiate.locate(self.key, self.node)
        return instantiate.build_callable(self.key, self.node, auto)

    def _object(self) -> object:
        if self.key not in self.objects:
            raise ConfigError(
                f"{self.key} was given from Python as an object ({self.name}), so only Python can give it again: "
                f"pass {argument_for(self.key)}= to runner.resume or runner.load, or to runner.replay, diff or verify."
            )
        return self.objects[self.key]


@dataclass(frozen=True)
class Blueprint:
    config: Config
    settings: Settings
    task: Part
    model: Part
    data: dict[str, Part]  # of train, val, test and predict, those that are set
    collate: Part | None
    augment: Augment
    policy: Part
    multiplier: Part
    freezer: Part
    optimizer: Part
    lr: float | None
    no_decay: bool
    loader: Part
    callbacks: dict[str, Part]
    logger: Part | None
    sampler: Part | None = None  # None: every sample once
    adapter: Part | None = None
    closure: bool = False  # optimizer.closure
    scoring_collate: Part | None = None  # for validation and the test. None: `collate`
    frozen: dict[str, Part] = field(default_factory=dict)


def read_blueprint(config: Config, objects: Mapping[str, object] | None = None) -> Blueprint:
    """Nothing is imported or made yet, so a stored model loads without the code that only training needs."""
    if not uses_lightning(config):
        return plain_blueprint(config, objects)
    from runner.assembly.lightning.supply import lightning_blueprint

    return lightning_blueprint(config, {} if objects is None else objects)


def uses_lightning(config: Config) -> bool:
    return config["task"].get("_target_") == TASK or builtin_value(config, "data.module") is not None


def plain_blueprint(config: Config, objects: Mapping[str, object] | None) -> Blueprint:
    def part(key: str, node: Any) -> Part:
        return Part(key, node, {} if objects is None else objects)

    data, optimizer = config["data"], optimizer_node(config)
    sampler, adapter = builtin_value(config, "sampler"), builtin_value(config, "adapter")
    sets = {"val": data.get("val"), "test": builtin_value(config, "data.test"), "predict": data.get("predict")}
    sets = {"train": data.get("train")} | {name: node for name, node in sets.items() if node is not None}
    return Blueprint(
        config=config,
        settings=read_settings(config),
        task=part("task", config["task"]),
        model=part("model", config["model"]),
        data={name: part(f"data.{name}", with_reader_keys(config, node)) for name, node in sets.items()},
        collate=None if data.get("collate") is None else part("data.collate", data["collate"]),
        augment=read_as("data.augment", Augment, data.get("augment") or {}),
        policy=part("lr_policy", config["lr_policy"]),
        multiplier=part("lr_multiplier", config["lr_multiplier"]),
        freezer=part("freezer", config["freezer"]),
        optimizer=part("optimizer", optimizer),
        lr=optimizer.get("lr"),
        no_decay=optimizer.get("no_decay", False),
        loader=part("loader", loader_node(config)),
        callbacks={k: part(f"callbacks.{k}", node) for k, node in config["callbacks"].items() if node is not None},
        logger=None if config["logger"].get("_target_") is None else part("logger", config["logger"]),
        sampler=None if sampler == {"_target_": None} else part("sampler", sampler),
        adapter=part("adapter", adapter) if adapter["_target_"] else None,
        closure=builtin_value(config, "optimizer.closure"),
        frozen={k: part(f"frozen.{k}", node) for k, node in builtin_value(config, "frozen").items() if node},
    )


def loader_node(config: Config) -> Config:
    builtin = [name for name in SECTIONS["loader"] if not is_own(config, f"loader.{name}")]
    return {name: value for name, value in config["loader"].items() if name not in builtin}


def optimizer_node(config: Config) -> Config:
    is_argument = is_own(config, "optimizer.closure")
    return {name: value for name, value in config["optimizer"].items() if name != "closure" or is_argument}


def bind_optimizer(node: Config, key: str = "optimizer") -> "partial[Optimizer]":
    """The optimizer's class with its options, waiting for its parameters."""
    options = dict(node)
    check_value(f"{key}.no_decay", options.pop("no_decay", False), bool)
    for name, value in options.items():
        if name in ("lr", "momentum", "weight_decay", "eps") and value is not None:
            check_value(f"{key}.{name}", value, NonNegative if name != "eps" else float | list[Any])
    return instantiate.factory(key, options, supplied=1)
