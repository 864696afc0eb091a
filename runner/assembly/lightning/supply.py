"""The objects that a module or a data module supplies to a run, in the way of those that are given from Python."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from runner.assembly.blueprint import Auto, Blueprint, Config, Part, plain_blueprint
from runner.assembly.data.splits import set_names
from runner.assembly.lightning.loaders import LoaderParts, same_collate, scoring_parts, training_parts
from runner.config.names import builtin_value, read_settings
from runner.config.python_objects import GIVEN
from runner.config.tree import flatten, under
from runner.errors import ConfigError
from runner.lightning.fit import Fit
from runner.lightning.kinds import TASK, is_data_module, overrides
from runner.lightning.schedulers import Schedulers, configure
from runner.lightning.task import Lightning
from runner.lightning.trainer import Trainer
from runner.parallel.group import Group
from runner.system.devices import CPU
from runner.system.seeding import random_state_kept, seed_everything


class Supply(Mapping[str, object]):
    """The `given` objects, and those of the config's nodes that name a method. Each is made when first asked for."""

    def __init__(self, config: Config, given: Mapping[str, object], group: Group | None = None) -> None:
        self.given, self.group, self.trainer = given, group or Group(), Trainer(read_settings(config), self)
        self._loaders: dict[str, Any] = {}
        self.read(config)

    def read(self, config: Config) -> None:
        """Take the config as it is once the loaders have had their say in it."""
        self.config, self.trainer.settings = config, read_settings(config)
        names = {key.removesuffix(f".{GIVEN}"): name for key, name in flatten(config).items() if key.endswith(GIVEN)}
        self.supplied = {key: name for key, name in names.items() if name.endswith("()") and key not in self.given}

    def __getitem__(self, key: str) -> object:
        if key not in self.supplied:
            return self.given[key]
        if key == "optimizer":
            return partial(configure, self.trainer, "lr_policy" in self.supplied)
        if key == "lr_policy":
            return self.schedulers
        if under(key, "data.val", "data.test"):
            split, _, name = key.removeprefix("data.").partition(".")
            if name not in self.scored(split):
                raise ConfigError(f"{key}: {self.supplied[key]} no longer gives the loaders that the run began with.")
            return self.scored(split)[name].dataset
        return getattr(self.training, {"data.train": "dataset", "data.collate": "collate", "sampler": "sampler"}[key])

    def __contains__(self, key: object) -> bool:
        return key in self.supplied or key in self.given

    def __iter__(self) -> Iterator[str]:
        """Only the data and the given objects, because to list the others would make them too early."""
        return iter([*self.given, *(key for key in self.supplied if under(key, "data"))])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @cached_property
    def schedulers(self) -> Schedulers:
        assert self.trainer.run
        return Schedulers(self.trainer, self.trainer.run.engine_clock)

    @property
    def origin(self) -> str:
        """The key of what has the loaders."""
        return "model" if builtin_value(self.config, "data.module") is None else "data.module"

    @property
    def has_data(self) -> bool:
        return any(under(key, "data") for key in self.supplied)

    @cached_property
    def holder(self) -> Any:
        """What has the loaders, after its `prepare_data` and `setup`."""
        trainer, key = self.trainer, self.origin
        part = Part(key, self.config["model"] if key == "model" else self.config["data"]["module"], self.given)
        with random_state_kept(CPU):
            seed_everything(trainer.settings.seed)
            holder = part.make()
            if key == "model":
                trainer.attach(holder)
            elif is_data_module(type(holder)):
                holder.trainer = trainer
            else:
                raise ConfigError(f"data.module: {part.name} is a {type(holder).__name__}, not a LightningDataModule.")
            trainer.prepare_data(holder, self.group)
            trainer.set_up(holder, "fit")
            # Before `setup` is called for the test, which may split the data anew.
            for split in ("train", "val"):
                self._load(holder, split)
        return holder

    def data_module(self) -> Any:
        return self.holder if self.origin == "data.module" else None

    def loaders(self, split: str) -> Any:
        """What `train_dataloader` and its like return; None if there is no such method."""
        if self.origin == "model" and not self.has_data and "holder" not in vars(self):
            raise AttributeError(f"self.trainer has no {split} loader: the data is not from a LightningDataModule.")
        holder = self.holder
        if split not in self._loaders:
            with random_state_kept(CPU):
                seed_everything(self.trainer.settings.seed)
                self.trainer.set_up(holder, split)
                self._load(holder, split)
        return self._loaders[split]

    @cached_property
    def training(self) -> LoaderParts:
        if not overrides(self.holder, "train_dataloader"):
            raise ConfigError(f"{self.origin}: {type(self.holder).__name__} has no train_dataloader. Add it.")
        return training_parts(f"{self.origin}: train_dataloader", self.loaders("train"))

    def scored(self, split: str) -> dict[str, LoaderParts]:
        if (key := f"{split} parts") not in self._loaders:
            with random_state_kept(CPU):
                seed_everything(self.trainer.settings.seed)
                self._loaders[key] = scoring_parts(f"{self.origin}: {split}_dataloader", self.loaders(split))
        return self._loaders[key]

    def scoring_collate(self) -> Callable[[list[Any]], Any] | None:
        """That of the validation and test loaders, which may differ from the training loader's."""
        splits = [split for split in ("val", "test") if any(under(key, f"data.{split}") for key in self.supplied)]
        first, *others = [parts.collate for split in splits for parts in self.scored(split).values()]
        if not all(same_collate(first, other) for other in others):
            raise ConfigError(
                f"{self.origin}: the validation and test loaders have different collate functions, and runner scores "
                "with one. Give them the same, or set data.test=null."
            )
        return first

    def _load(self, holder: Any, split: str) -> None:
        method = f"{split}_dataloader"
        self._loaders[split] = getattr(holder, method)() if overrides(holder, method) else None


@dataclass(frozen=True)
class _Made(Part):
    """A part that a function makes, since it shares objects with other parts."""

    function: Callable[[], Any]

    def check(self, supplied: int = 0) -> None:
        pass

    def make(self, auto: Auto | None = None, *first: object) -> Any:
        return self.function()

    def maker(self, auto: Auto | None = None) -> Callable[[], Any]:
        return self.function

    def make_callable(self, auto: Auto | None = None) -> Any:
        return self.function()


def lightning_blueprint(config: Config, objects: Mapping[str, object]) -> Blueprint:
    """A blueprint whose task, callback, policy and data share one stand-in for Lightning's Trainer."""
    supply = objects if isinstance(objects, Supply) else Supply(config, objects)
    blueprint = plain_blueprint(config, supply)
    trainer, tasks = supply.trainer, list[Lightning]()
    trainer.has_validation = "val" in blueprint.data or bool(builtin_value(blueprint.config, "data.folds"))
    trainer.val_sets = set_names(blueprint)

    def made(part: Part, function: Callable[[], Any]) -> Part:
        return _Made(part.key, part.node, part.objects, function)

    def task() -> Lightning:
        tasks.append(blueprint.task.make_callable())
        tasks[-1].trainer = trainer
        return tasks[-1]

    def callback() -> Fit:
        tasks[-1].fit = fit = Fit(trainer, supply.schedulers if "lr_policy" in supply.supplied else None)
        return fit

    changes: dict[str, Any] = {}
    if supply.origin == "model" and supply.has_data:  # It holds the data, so it is not made a second time.
        changes["model"] = made(blueprint.model, lambda: supply.holder)
    is_scored = any(under(key, "data.val", "data.test") for key in supply.supplied)
    if is_scored and (blueprint.collate is None or "data.collate" in supply.supplied):
        changes["scoring_collate"] = made(Part("data.collate", None, supply), supply.scoring_collate)
    if "lr_policy" in supply.supplied:
        changes["policy"] = made(blueprint.policy, lambda: supply.schedulers)
    if blueprint.task.target == TASK:
        hooks = made(Part("callbacks.lightning", {"_target_": TASK}, supply), callback)
        changes |= {"task": made(blueprint.task, task), "callbacks": {"_lightning": hooks} | blueprint.callbacks}
    return replace(blueprint, **changes)
