"""Making the task, the data sets and the model. assemble.py calls these functions in order."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from runner.assembly.blueprint import Blueprint, Config, Part, read_blueprint
from runner.assembly.data.facts import Facts, Unread, is_live, is_stream
from runner.assembly.data.length import clock_for
from runner.assembly.data.splits import make_sets, named_sets
from runner.assembly.instantiate import blamed
from runner.checkpoint.changes import SEED
from runner.config.clock import Clock
from runner.config.names import builtin_value
from runner.config.settings import Settings
from runner.engine.run import Run
from runner.errors import ConfigError
from runner.introspection.layer_summary import untouched
from runner.introspection.members import read
from runner.loader.augment import Augment
from runner.loader.no_data import NoData
from runner.loader.order import Order
from runner.loader.own_seeds import Held
from runner.loader.source import Source
from runner.models.hub_kernels import settle_hub_kernels
from runner.models.lora import Attached
from runner.optim.freezer import Stage
from runner.optim.lr_multiplier import ParameterGroup
from runner.optim.own_groups import MakeOptimizer, OwnGroups
from runner.optim.schedule import rate_at
from runner.optim.values import Values
from runner.protocols import Collate, Dataset, DatasetMembers, ModelMembers, Policy
from runner.system.devices import device_of, to_device
from runner.system.seeding import seed_everything
from runner.tasks.bound_task import BoundTask, bound
from runner.tasks.target_scaling import TargetScaling

if TYPE_CHECKING:
    from runner.assembly.updates import PlannedUpdate
    from runner.loader.iterable.stream import Stream

ADDS_MEANS = "validation_adds_means"  # a fact in run.json, so that `eval` reports what the run did


@dataclass
class Components:
    """A model with its task and its data. A stored run has no training set, and maybe no validation set."""

    config: Config
    settings: Settings
    task: Any  # the user's own object
    model: nn.Module
    facts: Facts
    train: Any
    val: Any
    collate: Collate | None
    test: Any = field(default=None, kw_only=True)
    adapter: Attached | None = field(default=None, kw_only=True)  # set when a stored run is loaded
    val_sets: dict[str, Any] = field(default_factory=dict, kw_only=True)  # if they have names; `val` is the first
    blueprint: Blueprint = field(default=None, kw_only=True)  # type: ignore[assignment]  # None: from `config`
    bound_task: BoundTask = field(default=None, kw_only=True)  # type: ignore[assignment]  # None: from `task`
    make_optimizer: MakeOptimizer | None = field(default=None, kw_only=True)  # None: the config's optimizer

    def __post_init__(self) -> None:
        self.blueprint = self.blueprint or read_blueprint(self.config)
        self.bound_task = self.bound_task or bound(self.task)

    def collate_for(self, dataset: object) -> Collate | None:
        own = self.blueprint.scoring_collate
        return own.make_callable() if own and dataset is not self.train else self.collate

    @property
    def trial_set(self) -> Any:
        """The dataset that trial passes read."""
        if self.val is None and self.test is not None and isinstance(self.facts.train, Unread):
            return self.test
        return self.train if self.val is None else self.val

    def require_trial_samples(self) -> None:
        """Trials are left out where the task would make its own samples, since that may step an environment."""
        if isinstance(unread := self.facts.train, Unread) and self.trial_set is self.train:
            raise LookupError(unread.why)

    def sample(self, size: int) -> tuple[Any, int]:
        """A batch of up to `size` samples, from the validation set if there is one, and its length."""
        dataset = self.trial_set
        if isinstance(dataset, NoData):
            return min(size, len(dataset)), min(size, len(dataset))
        collate = self.collate_for(dataset)
        if dataset is self.train and isinstance(self.facts.train, Unread):
            self.facts.train[0]  # It refuses.
        if is_stream(dataset):
            dataset = dataset.first(size, self.settings.seed)
        order = Order(len(dataset), size, self.settings.seed, shuffle=False)
        seeded_as = self.seeded_as("train" if self.val is None else "val")
        return Source(dataset, order, collate, seeded_as=seeded_as)[0].parts[0]

    def seeded_as(self, split: str) -> str | None:
        """For the `Source` of a split."""
        return split if self.facts.seeds_generators else None

    def streams(self) -> "list[Stream]":
        sets = (self.train, *(self.val_sets.values() or [self.val]), self.test)
        return list(filter(is_stream, sets))

    def folds(self) -> list[TargetScaling]:
        return list(self.bound_task.members.folds())


@dataclass
class Experiment(Components):
    """The components, with all that changes from step to step."""

    augment: Augment
    clock: Clock
    policy: Policy
    groups: list[ParameterGroup]
    stages: list[Stage]
    optimizer: "partial[Optimizer] | OwnGroups"
    order: Order | None = field(default=None, kw_only=True)  # of the training samples; None: the plain one
    updates: "list[PlannedUpdate]" = field(default_factory=list, kw_only=True)
    values: Values = field(default_factory=Values, kw_only=True)  # of `schedules`

    @property
    def policies(self) -> list[Policy]:
        return [self.policy, *(update.policy for update in self.updates)]


def create(
    blueprint: Blueprint,
    known: Mapping[str, Any],
    splits: Sequence[str],
    make: Callable[[Part, Facts], Dataset] | None = None,
    deferred: bool = False,
) -> Components:
    """Make the task, those of `splits` that the run has, and the model. `known` are a stored run's facts.

    With `deferred`, a large model's weights are deferred until it is sharded.
    """
    settings = blueprint.settings
    seed_everything(settings.seed)
    task = make_task(blueprint.task, adds_means=known.get(ADDS_MEANS, False))
    facts = Facts(
        {"target_kind": task.members.target_kind, **known},
        settings.seed,
        builtin_value(blueprint.config, "data.seed_generators"),
    )
    sets = make_sets(blueprint, splits, facts, make or make_dataset)
    val_sets = named_sets(sets)
    val = next(iter(val_sets.values()), sets.get("val"))
    task.tell(task.members.check_data, facts)

    make_model = blueprint.model.maker(facts)

    def seeded() -> nn.Module:
        seed_everything(known.get(SEED, settings.seed))
        with blamed("model", blueprint.model.node):
            return make_model()

    if deferred and not blueprint.model.is_given:
        from runner.assembly.sharding.deferred import build_deferred

        model = build_deferred(seeded)
    else:
        model = seeded()
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model: {blueprint.model.name} gives a {type(model).__name__}, not an nn.Module.")
    settle_hub_kernels(model, blueprint.model.node.get("use_kernels") is True)
    for dataset in sets.values():
        adapt(dataset, model)
    collate = blueprint.collate.make_callable() if blueprint.collate else task.members.collate
    return Components(
        *(blueprint.config, settings, task.source, model, facts, sets.get("train"), val, collate),
        val_sets=val_sets,
        test=sets.get("test"),
        blueprint=blueprint,
        bound_task=task,
        make_optimizer=blueprint.optimizer.make() if "optimizer" in blueprint.optimizer.objects else None,
    )


def make_task(part: Part, run: Run | None = None, adds_means: bool = False) -> BoundTask:
    task = BoundTask(part.make_callable(), run, adds_means)
    if isinstance(task.source, nn.Module) and any(p.requires_grad for p in task.source.parameters()):
        raise ConfigError(f"{part.key} has trainable parameters, which nothing would update. Put them in the model.")
    if type(task.source).__module__ == "torch.nn.modules.loss":
        raise ConfigError(
            f"{part.key}: {type(task.source).__name__} is a loss, and a task takes the model and a batch. Choose "
            'task=regression or task=classification, or give a function that returns runner.Output({"loss": loss}).'
        )
    return task


def prepare_model(components: Components) -> None:
    """Give lazy layers their sizes, and let the task prepare the model. This may run the task.

    A model that was given on a device stays there, so the task and its inputs go to the model.
    """
    task, model, device = components.bound_task, components.model, device_of(components.model)
    task.to(device)
    if any(map(is_lazy, model.parameters())) and (components.train is not None or components.val is not None):
        with untouched(model):
            task.evaluator().update(model, *to_device(components.sample(2), device))
    task.tell(task.members.prepare, model, components.facts)


def make_dataset(part: Part, facts: Facts, *first: object, model: nn.Module | None = None) -> Any:
    dataset = part.make(facts, *first)
    if is_live(dataset):
        return dataset
    is_iterable = isinstance(dataset, IterableDataset) and part.key != "data.predict"
    if not is_iterable:
        check_dataset(part.key, dataset)
    if part.is_given and read(DatasetMembers, dataset).use_preprocessing:
        dataset = copy.copy(dataset)  # It is about to be changed, and its owner may use it again.
    if is_iterable:
        from runner.loader.iterable.stream import Stream

        with blamed(part.key, {"_target_": part.name}):
            dataset = Stream(dataset, part.key, facts.seed, facts.seeds_generators)
    elif facts.seeds_generators:  # for what reads items before training, such as the scaling of targets
        Held(dataset, part.key).seed(facts.seed)
    adapt(dataset, model)
    return dataset


def check_dataset(key: str, dataset: Any) -> None:
    if isinstance(dataset, DataLoader):
        raise ConfigError(f"{key} is a DataLoader. Give its .dataset, and set the batch size with loader.batch_size.")
    if isinstance(dataset, tuple) and dataset and all(isinstance(entry, Tensor) for entry in dataset):
        raise ConfigError(f"{key} is a tuple of tensors. Give torch.utils.data.TensorDataset(inputs, targets).")
    if isinstance(dataset, IterableDataset):
        raise ConfigError(
            f"{key}: {type(dataset).__name__} is an IterableDataset, and data.folds and predict read samples by "
            "index. Give a data set with __len__ and __getitem__."
        )
    if not all(hasattr(dataset, m) for m in ("__len__", "__getitem__")):
        raise ConfigError(
            f"{key}: {type(dataset).__name__} is not indexable. Give it __len__ and __getitem__, "
            "or make it a torch.utils.data.IterableDataset."
        )
    if isinstance(dataset, str | type):
        raise ConfigError(f"{key}: {dataset!r} is not a data set. Give an object with __len__ and __getitem__.")
    if len(dataset) == 0:
        raise ConfigError(f"{key}: {type(dataset).__name__} is empty. Check its files and its split.")


def adapt(dataset: object, model: nn.Module | None) -> None:
    """Let a data set of images prepare them as the model's weights expect."""
    use, preprocessing = read(DatasetMembers, dataset).use_preprocessing, read(ModelMembers, model).preprocessing
    if use and preprocessing is not None:
        use(preprocessing)


def make_clock(settings: Settings, samples: int, dataset: object = None) -> Clock:
    loader = settings.loader
    return clock_for(settings, Order(samples, loader.batch_size, drop_last=loader.drop_last), dataset)


def make_policy(part: Part, lr: float | None, clock: Clock) -> Policy:
    if isinstance(part.node, dict) and part.node.get("steps_per_epoch") == "auto":
        clock.require_epochs(f"{part.key}.steps_per_epoch")
    policy = part.make_callable({"clock": clock, **vars(clock), "lr": lr})
    with blamed(part.key, part.node):
        for step in (0, clock.total_steps - 1):
            rate_at(policy, step)
    return policy
