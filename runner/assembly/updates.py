"""`updates`: which parameters each optimizer moves, by which loss, and at what rate."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from runner.assembly import instantiate
from runner.assembly.blueprint import Config, Part, bind_optimizer
from runner.assembly.experiment import Components, make_policy, make_task
from runner.config.checks import Count, read_as, signature
from runner.config.clock import Clock
from runner.config.names import builtin_value
from runner.errors import ConfigError
from runner.introspection.members import read
from runner.optim.freezer import Stage
from runner.optim.lr_multiplier import ParameterGroup, spare_from_decay
from runner.optim.matching import backbone_regex, check_regex, matching
from runner.protocols import Policy, PolicyMembers
from runner.tasks.bound_task import BoundTask

log = logging.getLogger(__name__)
MATRICES, REST = "matrices", "rest"


@dataclass(frozen=True)
class Entry:
    params: str  # a regex, MATRICES or REST
    task: Mapping[str, Any] | None = None
    optimizer: Mapping[str, Any] | None = None
    lr_policy: Mapping[str, Any] | None = None
    every: Count = 1


@dataclass
class PlannedUpdate:
    name: str
    task: BoundTask | None  # None: it shares a pass of the top-level task
    optimizer: "partial[Optimizer]"
    optimizer_part: Part
    groups: list[ParameterGroup]
    policy: Policy
    scale: float  # of the policy's rate
    every: int

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group.names]


def read_updates(config: Config) -> dict[str, Entry]:
    """The entries of `updates`, checked as far as that is possible without a model."""
    nodes = {name: node for name, node in builtin_value(config, "updates").items() if node is not None}
    entries = {name: read_as(f"updates.{name}", Entry, node) for name, node in nodes.items()}
    for name, entry in entries.items():
        key = f"updates.{name}"
        if name in ("val", "test", "lr") or "/" in str(name):
            raise ConfigError(f'{key}: the log could not tell "{name}/loss" from its other values. Rename it.')
        with _as_params():
            check_regex(key, entry.params)
        if entry.task is not None:
            Part(f"{key}.task", entry.task, {}).check_callable()
        if entry.optimizer is not None:
            bind_optimizer(dict(entry.optimizer), f"{key}.optimizer")
    return entries


def plan_updates(
    components: Components, clock: Clock, policy: Policy, groups: list[ParameterGroup], stages: list[Stage]
) -> list[PlannedUpdate]:
    """`policy` and `groups` are the top-level ones, which an update uses unless it has its own."""
    entries = read_updates(components.config)
    with _as_params():
        chosen = _choose(entries, components.model)
    updates = []
    for name, entry in entries.items():
        own = [replace(group, names=[n for n in group.names if n in chosen[name]]) for group in groups]
        updates.append(_plan(name, entry, components, clock, policy, own))
    if updates:
        _check_cover(updates, components.model, stages)
    return updates


@contextmanager
def _as_params() -> Iterator[None]:
    """Reword the errors of `matching`: they name the key `regex`, which in an update is called `params`."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(str(error).replace(".regex", ".params")) from error


def _choose(entries: dict[str, Entry], model: nn.Module) -> dict[str, set[str]]:
    chosen = {
        name: _matrices(model) if entry.params == MATRICES else set(matching(f"updates.{name}", entry.params, model))
        for name, entry in entries.items()
        if entry.params != REST
    }
    rest = {name for name, _ in model.named_parameters()}.difference(*chosen.values())
    chosen |= {name: rest for name, entry in entries.items() if entry.params == REST}
    for name, names in chosen.items():
        if not names:
            what = "hidden matrix" if entries[name].params == MATRICES else "parameter that the other updates leave"
            raise ConfigError(f"updates.{name}.params: {type(model).__name__} has no {what}. Use one optimizer for it.")
    return chosen


def _matrices(model: nn.Module) -> set[str]:
    """The 2-D weights, without the embeddings and the head, which Muon is not made for."""
    tables = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)}
    body = set(matching("updates", backbone_regex(model), model))
    return {name for name, p in model.named_parameters() if p.ndim == 2 and id(p) not in tables and name in body}


def _plan(
    name: str, entry: Entry, components: Components, clock: Clock, policy: Policy, groups: list[ParameterGroup]
) -> PlannedUpdate:
    key, blueprint, scale = f"updates.{name}", components.blueprint, 1.0
    part = blueprint.optimizer if entry.optimizer is None else Part(f"{key}.optimizer", entry.optimizer, {})
    optimizer = bind_optimizer(part.node, part.key)
    lr = optimizer.keywords.get("lr", getattr(signature(optimizer.func).parameters.get("lr"), "default", None))
    if not isinstance(lr, int | float):
        raise ConfigError(f"{part.key}.lr is missing. Give the base learning rate, which lr_policy scales.")
    if entry.lr_policy is not None:
        policy = make_policy(Part(f"{key}.lr_policy", _with_clock_and_lr(key, entry.lr_policy), {}), lr, clock)
        for concern in read(PolicyMembers, policy).concerns():
            log.warning(f"{key}.{concern}")
    elif entry.optimizer is not None:
        if not blueprint.lr:
            raise ConfigError(
                f"{key}: its learning rate follows lr_policy in proportion to optimizer.lr, which must be above 0."
            )
        scale = lr / blueprint.lr
    if entry.optimizer is not None:  # Its own `no_decay` holds, whatever the top-level one is.
        groups = _without_decay_split(groups)
        groups = spare_from_decay(groups, components.model) if entry.optimizer.get("no_decay") else groups
    task = None if entry.task is None else _own_task(Part(f"{key}.task", entry.task, {}), components)
    return PlannedUpdate(name, task, optimizer, part, [g for g in groups if g.names], policy, scale, entry.every)


def _with_clock_and_lr(key: str, node: Mapping[str, Any]) -> Config:
    """The options in conf/lr_policy pass `clock` and `lr` as `auto`. An update's own policy gets them unasked."""
    if not isinstance(node.get("_target_"), str):
        return dict(node)
    takes = signature(instantiate.locate(f"{key}.lr_policy._target_", node["_target_"])).parameters
    return {name: "auto" for name in ("clock", "lr") if name in takes} | dict(node)


def _without_decay_split(groups: list[ParameterGroup]) -> list[ParameterGroup]:
    whole: dict[str, ParameterGroup] = {}
    for group in groups:
        name = group.name.removesuffix("/no_decay")
        whole.setdefault(name, ParameterGroup(name, group.ratio)).names += group.names
    return list(whole.values())


def _own_task(part: Part, components: Components) -> BoundTask:
    task = make_task(part, components.bound_task.run)
    task.tell(task.members.check_data, components.facts)
    task.tell(task.members.prepare, components.model, components.facts)
    if task.members.folds():
        raise ConfigError(f"{part.key} rescales its targets, which only the top-level task may do. Set it as `task`.")
    return task


def _check_cover(updates: list[PlannedUpdate], model: nn.Module, stages: list[Stage]) -> None:
    names = [name for name, _ in model.named_parameters()]
    trainable = [name for name in names if any(name not in stage.frozen for stage in stages)]
    owners: dict[str, list[PlannedUpdate]] = {name: [] for name in names}
    for update in updates:
        for name in update.names:
            owners[name].append(update)
    if idle := [name for name in trainable if not owners[name]]:
        raise ConfigError(
            f"updates: {len(idle)} trainable parameters are in no update, such as {', '.join(idle[:3])}.\n"
            f"Widen a regex, add an update with params: {REST}, or freeze them."
        )
    for name in trainable:
        if len(sharing := [update.name for update in owners[name] if update.task is None]) > 1:
            raise ConfigError(
                f"updates.{sharing[0]} and updates.{sharing[1]} share a pass and would both update {name}. Narrow the "
                "params of one. (optimizer=muon brings the updates muon and adamw.)"
            )
