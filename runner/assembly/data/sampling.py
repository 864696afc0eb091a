"""From the `sampler` node to the order of the training data, and the clock that follows from it."""

import logging
from collections import ChainMap
from collections.abc import Iterable
from dataclasses import replace
from statistics import mode
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset, WeightedRandomSampler

from runner.assembly import instantiate
from runner.assembly.blueprint import Auto, Part
from runner.assembly.data.facts import is_live
from runner.assembly.data.length import clock_for
from runner.assembly.data.ramp import announce_ramp, batch_sizes, is_ramped, make_ramp, note_batch_sizes, refuse_ramp
from runner.assembly.experiment import Components, Experiment
from runner.config.batches import SAMPLER_BATCH_SIZE
from runner.config.clock import Clock
from runner.config.names import builtin_value
from runner.config.tree import flatten
from runner.data.digests import digest
from runner.data.folds import View
from runner.errors import ConfigError, DataChanged
from runner.introspection.members import read
from runner.loader.no_data import NoData
from runner.loader.order import Order
from runner.parallel.group import Group
from runner.protocols import DatasetMembers
from runner.system.devices import CPU
from runner.system.seeding import Stream, derive, random_state_kept, reseed

if TYPE_CHECKING:
    from runner.loader.sampled import Epochs

log = logging.getLogger(__name__)
_DATASET = ("dataset", "data_source")  # the second is torch's name for it
_CHECKED_AHEAD = 2_000_000  # draws; epochs beyond them are checked when they come


def order_data(components: Components, step: int = 0) -> tuple[Order, Clock]:
    """The order of the training samples for a process that starts at `step`, and the run's length."""
    note_batch_sizes(components, step)
    order, clock = _order_and_clock(components, step)
    if order.ramp:
        announce_ramp(components, order.ramp, clock)
    return order, clock


def _order_and_clock(components: Components, step: int) -> tuple[Order, Clock]:
    settings, part = components.settings, components.blueprint.sampler
    if is_live(components.train):
        from runner.assembly.data.live import order_live

        refuse_ramp(components, "with data.live, the reader cuts batches of one size")
        return order_live(components, step)
    if isinstance(components.train, IterableDataset):
        from runner.assembly.data.iterable import order_stream

        refuse_ramp(components, "data.train is a stream, which is cut into batches of one size as it is read")
        return order_stream(components, step)
    if isinstance(components.train, NoData) and components.val is not None and not settings.trainer.val_every_steps:
        log.info("data=none: an epoch is one step, so each step is validated. trainer.val_every_steps changes that.")
    members = read(DatasetMembers, components.train)
    if members.mixed_sources:
        from runner.assembly.data.mixing import order_mixture

        return order_mixture(components, members.mixed_sources(), step)
    if part is None and members.own_order:
        order = _plain(components)
        return members.own_order(order), clock_for(settings, order, components.train, components.facts, step)
    if settings.loader.shuffle and (name := _with_own_order(components.train)):
        cause = "the sampler" if part else "data.folds" if isinstance(components.train, View) else "what wraps it"
        log.warning(
            f"data.train: {name} has an order that reads its files mostly in sequence, and {cause} replaces that "
            "order. Samples are read at random, which is slow on large data, and the order takes memory for each."
        )
    if part is None:
        order = _plain(components)
        return order, clock_for(settings, order, components.train, components.facts, step)
    from runner.loader.sampled import SampledOrder

    epochs = sampled_epochs(components, part, components.train)
    first = epochs.first
    if first.is_batched:
        refuse_ramp(components, f"the sampler {epochs.draw.name} makes its own batches")
    usual = mode(np.diff(first.bounds).tolist()) if first.is_batched else epochs.batch_size
    ramp = make_ramp(components, len(first.indices))
    order = SampledOrder(
        len(components.train), usual, settings.seed, drop_last=epochs.drop_last, epochs=epochs, ramp=ramp
    )
    clock = clock_for(settings, order, components.train, components.facts, step)
    begun = ramp.place(clock.total_steps - 1).epoch + 1 if ramp else clock.epochs
    for number in range(1, min(begun, 2 + _CHECKED_AHEAD // len(first.indices))):
        order.epoch(number)
    _require_same_order(components, digest(first.indices[: first.bounds[-1]], np.asarray(first.bounds)))
    components.facts.known[SAMPLER_BATCH_SIZE] = order.fixed_batch_size
    own_size = order.fixed_batch_size != epochs.batch_size
    note = " These take the place of loader.batch_size in training." if own_size else ""
    log.info(f"sampler: an epoch has {order.describe()}.{note}")
    return order, clock


def order_for(experiment: Experiment, group: Group) -> Order:
    """This rank's view of the order."""
    order = experiment.order or _plain(experiment)
    trainer = experiment.settings.trainer
    return replace(order, rank=group.rank, ranks=group.size, accumulate=trainer.passes, slices=trainer.slices)


def require_one_order(components: Components, group: Group) -> None:
    """Every rank calls this, outside `group.together`."""
    for stream in components.streams():
        from runner.assembly.data.iterable import require_one_stream

        require_one_stream(stream, group)
    if is_live(components.train):
        return  # Its reader compares each epoch's order.
    if components.blueprint.sampler and len(set(group.gather(components.facts[_fact(components)]))) > 1:
        raise ConfigError(
            "sampler: the ranks drew different orders. It must give the order of all ranks, so it cannot depend "
            "on the rank, or on the order of a set of strings."
        )


def _plain(components: Components) -> Order:
    loader, seed, size = components.settings.loader, components.settings.seed, len(components.train)
    ramp = make_ramp(components, size)
    return Order(size, batch_sizes(components)[0], seed, loader.shuffle, loader.drop_last, ramp=ramp)


def _with_own_order(dataset: object) -> str | None:
    """The name of a data set that has an order of its own: this one, or one that it wraps."""
    if isinstance(dataset, View | Subset):
        return _with_own_order(dataset.whole if isinstance(dataset, View) else dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return next(filter(None, map(_with_own_order, dataset.datasets)), None)
    return type(dataset).__name__ if read(DatasetMembers, dataset).own_order else None


def sampled_epochs(components: Components, part: Part, train: Any, start: int = 0) -> "Epochs":
    """Make the sampler for the dataset `train`, and draw its epoch `start`."""
    from runner.loader.sampled import Epochs
    from runner.loader.seeded import Seeded

    settings, loader = components.settings, components.settings.loader
    if not loader.shuffle:
        raise ConfigError("loader.shuffle=false would be ignored: the sampler decides the order. Leave one out.")
    if part.is_given and builtin_value(components.config, "data.folds"):
        raise ConfigError(
            "sampler= was made for all of the data, and with data.folds its indices would mean other samples. "
            "Choose one in the config, such as sampler=weighted, which is made for the training part."
        )
    batch_size = batch_sizes(components)[0]
    auto = dict.fromkeys(_DATASET, train) | {"batch_size": batch_size, "drop_last": loader.drop_last}
    with random_state_kept(CPU):
        reseed(derive(settings.seed, Stream.ORDER))
        known: Any = components.facts
        sampler = part.make() if part.is_given else _build(part.key, part.node, ChainMap(auto, known))
    if not isinstance(sampler, Iterable) or isinstance(sampler, type):
        raise ConfigError(f"sampler: {part.name} gives a {type(sampler).__name__}, not an object with __iter__.")
    if isinstance(sampler, WeightedRandomSampler) and len(sampler.weights) < len(train):
        raise ConfigError(
            f"sampler: it has {len(sampler.weights)} weights for {len(train)} samples, and would never draw "
            "the rest. Give one for each sample, not for each class, or use sampler=balanced."
        )
    data = [train, *(given for key, given in part.objects.items() if key.startswith("data."))]
    draw = Seeded(sampler, settings.seed, len(train), data)
    with instantiate.blamed(part.key, {"_target_": part.name}):
        epochs = Epochs(draw, batch_size, loader.drop_last, start, is_ramped(components))
        if not start:
            draw.check()
    if epochs.first.is_batched and loader.drop_last and not getattr(sampler, "drop_last", False):
        raise ConfigError(
            f"loader.drop_last would be ignored: {draw.name} makes its own batches. "
            "Set it to false, or give the sampler `drop_last: auto` and an attribute of that name."
        )
    return epochs


def _build(key: str, node: dict[str, Any], auto: Auto) -> Any:
    """Unlike other components, a sampler inside another gets its `auto` arguments too."""
    from runner.loader.seeded import refuse_distributed

    refuse_distributed(instantiate.locate(f"{key}._target_", str(node["_target_"])))
    inner = {
        name: _build(f"{key}.{name}", value, auto)
        for name, value in node.items()
        if isinstance(value, dict) and "_target_" in value and node.get("_recursive_", True)
    }
    node = node | dict.fromkeys(inner, "auto")
    for name, value in flatten(node, lists=True).items():
        parent, _, last = name.rpartition(".")
        if value == "auto" and parent and (last in _DATASET or parent == "_args_"):
            raise ConfigError(f"{key}.{name}: `auto` is not filled in here. Give it as a named argument of a sampler.")
    outer: Any = auto
    return instantiate.build(key, node, ChainMap(inner, outer))


def _require_same_order(components: Components, order: str) -> None:
    facts, name = components.facts, _fact(components)
    if facts.known.get(name, order) != order and not facts.data_may_differ:
        raise DataChanged(
            "sampler: it no longer gives the order that this run began with, so its code or what it reads of the "
            "data has changed.\nRestore that, or resume with --accept-data to continue in the new order."
        )
    facts.known[name] = order


def _fact(components: Components) -> str:
    return f"order/{components.settings.seed}"  # A branch may take another seed.
