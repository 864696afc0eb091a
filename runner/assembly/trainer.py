"""Wiring the loop around an experiment that is on its device."""

import copy
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from torch import nn
from torch.utils.data import IterableDataset

from runner.assembly.attributes import watch_attributes
from runner.assembly.blueprint import Part
from runner.assembly.data.facts import is_live, is_stream
from runner.assembly.data.length import tally_for
from runner.assembly.data.ramp import batch_sizes
from runner.assembly.data.sampling import order_for
from runner.assembly.data.stale import StaleCheck
from runner.assembly.experiment import Components, Experiment
from runner.assembly.optimization import attach_callbacks, build_optimization
from runner.assembly.placing import pass_size
from runner.checkpoint.changes import Base
from runner.checkpoint.portable import Portable
from runner.checkpoint.saving import ATTRIBUTES, Checkpoints
from runner.checkpoint.spread import Spread
from runner.config.names import is_own
from runner.config.python_objects import GIVEN
from runner.engine.callbacks import Callbacks
from runner.engine.checklist import Checklist
from runner.engine.debug.modes import SMOKE_BATCHES, FirstBatch, Smoke
from runner.engine.debug.profiler import Profiler
from runner.engine.run import Run
from runner.engine.step import Step
from runner.engine.trainer import Trainer
from runner.engine.validation.monitor import Monitor
from runner.engine.validation.named_sets import NamedSets
from runner.engine.validation.validator import Validator
from runner.errors import ConfigError, RunError
from runner.introspection.members import idle_members, methods, read, require_methods
from runner.loader.no_data import Counts, NoData
from runner.loader.order import Order
from runner.loader.source import Source
from runner.optim.hidden_state import inner_optimizers
from runner.parallel.group import Group
from runner.parallel.wrappers import Local
from runner.protocols import CallbackMembers, Loader, Stateful
from runner.stats.reporter import RunInfo, Tracker
from runner.stats.throughput import Throughput
from runner.stats.training import TrainingStats
from runner.store.run_dir import RunDir
from runner.system.devices import CPU
from runner.tasks.task_module import TaskModule

if TYPE_CHECKING:
    from runner.assembly.data.live import LiveTraining
    from runner.engine.fitting import Fitting
    from runner.engine.layers import LayerLog
    from runner.loader.iterable.loader import StreamLoader
    from runner.loader.iterable.stream import Stream

log = logging.getLogger(__name__)


def build_trainer(
    experiment: Experiment,
    parallel: Local,
    monitor: Monitor | None,
    group: Group,
    directory: RunDir,
    throughput: Throughput | None = None,
    base: Base | None = None,
) -> Trainer:
    """`base` is what a checkpoint of changes is relative to."""
    settings, model, debug = experiment.settings, experiment.model, experiment.settings.debug.mode
    order = order_for(experiment, group)
    live = _live_training(experiment, order, group)
    make_loader = partial(_training_loader, experiment, order, group, live)
    loader, fitting = _fitted(experiment, "train", make_loader, order, group)
    stream = cast("StreamLoader", loader) if isinstance(experiment.train, IterableDataset) else None
    reader = None if debug == "overfit" else live.reader if live else stream  # Its place does not follow from the step.
    optimization = build_optimization(experiment, parallel, group, fitting)

    run = experiment.bound_task.run or Run(model, None, experiment.clock, group, directory.path)
    run.optimizer, run.optimizers = optimization.schedule.optimizer, optimization.optimizers
    run.ema, run.guard = optimization.average, optimization.step.guard
    train = experiment.train
    run.train_set = (
        train.dataset if is_live(train) or is_stream(train) else None if isinstance(train, NoData) else train
    )
    made = {name: part.make(experiment.facts) for name, part in experiment.blueprint.callbacks.items()}
    callbacks = Callbacks(live.callbacks(made) if live else made)
    attach_callbacks(optimization, callbacks, run, experiment)
    for name, callback in callbacks.named.items():
        if check := read(CallbackMembers, callback).check_before_training:
            check(run, f"callbacks.{name}")

    totals = [f"{update.name}/loss" for update in experiment.updates if update.task]
    tally = tally_for(order, experiment.train, experiment.facts)
    stats = TrainingStats(experiment.clock.total_steps, settings.log.window, group, totals, tally, throughput, not live)
    checklist, objects = Checklist(group), _users_objects(experiment, callbacks, group)
    users, attributes = _with_state(objects), None
    if settings.checkpoint.attributes:
        optimizers = {
            f"updates.{r.name}.optimizer" if r.name else "optimizer": r.optimizer for r in optimization.schedule.each
        }
        optimizers |= {
            f"{key}.{path}": o for key, outer in optimizers.items() for path, o in inner_optimizers(outer).items()
        }
        attributes = watch_attributes(experiment, objects | optimizers, group)
        users = {ATTRIBUTES: attributes} | users  # Their own `load_state_dict` has the last word.
    parts = {"run": run, "stats": stats, "monitor": monitor, "follow_up": checklist, "stream": reader}
    present: dict[str, Any] = {k: part for k, part in (parts | optimization.parts | users).items() if part is not None}
    # A run that began before there was such a key keeps its checkpoints in one file.
    has_key = "sharded" in experiment.config["checkpoint"] and not is_own(experiment.config, "checkpoint.sharded")
    saving = settings.checkpoint if has_key else replace(settings.checkpoint, sharded=False)
    checkpoints = Checkpoints(directory, saving, group, model, present, users, base)
    if saving.spread:
        clock, patience = experiment.clock, settings.early_stop.patience
        shortest = patience and (patience + 1) * (settings.trainer.val_every_steps or clock.steps_per_epoch)
        checkpoints.spread = Spread(saving.spread, clock.total_steps, shortest, GIVEN in experiment.config["model"])

    own: dict[str, object] = {"profile": Profiler()} if settings.trainer.profile else {}
    stale = None
    if live:
        own["live"], live.train_mode = live, optimization.schedule.train_mode
    if run.train_set is not None and debug != "overfit" and not (live and train.has_state):
        reading = fitting.loader.loader if fitting else loader
        own["stale"] = stale = StaleCheck(train, model, reading, optimization.schedule.expects_edits)
    scorer = partial(build_validator, experiment, parallel.task_module, group)
    test_batches = SMOKE_BATCHES if debug == "smoke" else None
    return Trainer(
        settings=settings,
        run=run,
        schedule=optimization.schedule,
        loader=loader,
        train_step=optimization.step,
        stats=stats,
        validator=None if experiment.val is None else scorer(batches=settings.trainer.val_batches),
        monitor=monitor,
        ema=optimization.average,
        checkpoints=checkpoints,
        callbacks=callbacks,
        attributes=attributes,
        order=None if reader or debug == "overfit" else order,
        layers=_layer_log(experiment, optimization.step),
        checklist=checklist,
        tester=None if experiment.test is None else scorer(split="test", batches=test_batches),
        own_callbacks=Callbacks(own | ({"smoke": Smoke(checkpoints)} if debug == "smoke" else {})),
        samples_of=reader.samples if reader else (lambda step: order.samples(0 if debug == "overfit" else step)),
        check_data=stale or (lambda: None),
        why_inexact=_why_inexact(train),
        findings=lambda: {"facts": copy.deepcopy(experiment.facts.known)} if fitting else {},
    )


def _layer_log(experiment: Experiment, step: Step) -> "LayerLog | None":
    if not experiment.settings.log.layers:
        return None
    from runner.engine.layers import LayerLog

    return LayerLog(step, experiment.settings.log.period, experiment.clock.total_steps)


def _live_training(experiment: Experiment, order: Order, group: Group) -> "LiveTraining | None":
    if not is_live(experiment.train):
        return None
    from runner.assembly.data.live import LiveTraining

    return LiveTraining(experiment, order, group)


def _why_inexact(train: object) -> str | None:
    if is_stream(train) and train.repeats is False:
        return f"data.train: {train.name} gives different samples each time it is read"
    return train.why_inexact if is_live(train) else None


def _training_loader(
    experiment: Experiment, order: Order, group: Group, live: "LiveTraining | None", passes: int
) -> Loader:
    order = replace(order, accumulate=passes) if passes != order.accumulate else order
    loader: Loader
    if live:
        loader = live.loader(passes)
    elif isinstance(experiment.train, IterableDataset):
        from runner.assembly.data.iterable import training_loader

        loader = training_loader(experiment, order, experiment.augment, group)
    else:
        loader = build_loader(
            experiment,
            Source(
                experiment.train, order, experiment.collate, experiment.augment, seeded_as=experiment.seeded_as("train")
            ),
            group,
        )
    return FirstBatch(loader) if experiment.settings.debug.mode == "overfit" else loader


def build_validator(
    components: Components,
    task_module: TaskModule,
    group: Group,
    size: int | None = None,
    split: str = "val",
    batches: int | None = None,
) -> Validator | NamedSets:
    """`batches` limits each set to the first so many, of a size that does not depend on the ranks."""
    if split == "val" and components.val_sets:
        sets = components.val_sets.items()
        return NamedSets(
            [validator_for(components, data, task_module, group, size, f"val/{name}", batches) for name, data in sets]
        )
    return validator_for(
        components, components.test if split == "test" else components.val, task_module, group, size, split, batches
    )


def validator_for(
    components: Components,
    dataset: Any,
    task_module: TaskModule,
    group: Group,
    size: int | None,
    split: str,
    batches: int | None = None,
) -> Validator:
    settings = components.settings
    is_split = settings.loader.split_val
    slices, readers = (settings.trainer.slices, group) if is_split else (None, Group(device=group.device))
    total = (settings.loader.val_batch_size or size or pass_size(components, readers.size)) * (slices or readers.size)
    first = batch_sizes(components)[0]  # Scores must stay comparable when the batch size changes.
    if components.bound_task.wants_run and not (settings.loader.val_batch_size or slices):
        # A loss over gathered rows depends on the batch, so the ranks must not shape it.
        total = pass_size(components, 1, first)
    limit = batches * (settings.loader.val_batch_size or first) if batches else None
    order = Order(0, total, settings.seed, False, rank=readers.rank, ranks=readers.size, slices=slices)
    if isinstance(dataset, IterableDataset):
        from runner.assembly.data.iterable import scored_end, scoring_loader

        stream = cast("Stream", dataset)
        end = scored_end(components, stream, limit)
        order = replace(order, size=end.offset, seed=end.seed)
    else:
        order = replace(order, size=min(len(dataset), limit or len(dataset)))

    def make_loader(passes: int) -> Loader:
        cut = replace(order, accumulate=passes)
        if isinstance(dataset, IterableDataset):
            return scoring_loader(components, stream, cut, end, group)
        collate = components.collate_for(dataset)
        source = Source(dataset, cut, collate, repeats=True, seeded_as=components.seeded_as(split))
        return build_loader(components, source, group)

    loader, fitting = _fitted(components, split, make_loader, order, group)
    seed, precision = settings.seed, settings.trainer.precision
    arguments = (
        task_module,
        components.bound_task,
        loader,
        order.steps_per_epoch,
        group,
        seed,
        precision,
        split,
        order.size,
    )
    if not slices:
        return Validator(*arguments, fitting, is_split)
    from runner.engine.validation.sliced import SlicedValidator

    return SlicedValidator(slices, *arguments)


def _fitted(
    components: Components, split: str, make: Callable[[int], Loader], order: Order, group: Group
) -> "tuple[Loader, Fitting | None]":
    """`make` gives the loader for a number of passes."""
    if components.settings.trainer.accumulate != "auto":
        return make(order.accumulate), None
    from runner.assembly.fitting import make_fitting

    # Not the sizes of earlier processes: a replay of their steps must cut the passes as they did.
    largest = max(components.settings.loader.sizes.values()) if order.ramp else order.batch_size
    fitting = make_fitting(components, split, make, math.ceil(largest / order.ranks), group)
    return fitting.loader, fitting


def build_loader(components: Components, source: Source, group: Group) -> Loader:
    if isinstance(source.dataset, NoData):
        return Counts(source.order)
    workers = components.settings.loader.num_workers
    loader = components.blueprint.loader.make({}, source, group.device, None if workers == "auto" else workers)
    require_methods("loader", Loader, loader)
    return loader


def make_tracker(part: Part | None, run: RunInfo) -> Tracker:
    if part is None:
        return Tracker()
    logger = part.make({"run": run})
    for warning in idle_members({"logger": ("logger", logger)}):
        log.warning(warning)
    return Tracker(logger)


def _users_objects(experiment: Experiment, callbacks: Callbacks, group: Group) -> dict[str, object]:
    """The tasks, policies, callbacks and any live set, by their config keys."""
    users: dict[str, object] = {"task": experiment.task, "lr_policy": experiment.policy}
    users |= {f"callbacks.{name}": callback for name, callback in callbacks.named.items()}
    if is_live(experiment.train):
        users["data.train"] = experiment.train.dataset
    for update in experiment.updates:
        own = {"task": update.task and update.task.source, "lr_policy": update.policy}
        users |= {f"updates.{update.name}.{key}": part for key, part in own.items() if part is not users[key]}
        if update.task and isinstance(update.task.source, nn.Module):
            update.task.source.to(group.device)
    return users


def _with_state(users: dict[str, object]) -> dict[str, Any]:
    """Those that have a `state_dict`, checked now rather than at the first save."""
    found: dict[str, Any] = {key: part for key, part in users.items() if "state_dict" in methods(Stateful, part)}
    for key, component in found.items():
        if "load_state_dict" not in methods(Stateful, component):
            raise ConfigError(f"{key} has state_dict() but no load_state_dict(), so it could not resume. Add it.")
        try:
            Portable(component, key, CPU).state_dict()
        except RunError as error:
            raise ConfigError(str(error)) from error
    return found
