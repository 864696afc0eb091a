"""From a blueprint to a run that is ready for its next step. Training and `plan` both come through here."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from runner.assembly.attributes import traceless_trials
from runner.assembly.blueprint import Blueprint, bind_optimizer
from runner.assembly.concerns import warn_about_setup
from runner.assembly.data.fingerprints import DataCheck
from runner.assembly.data.leaks import held_out_sets, warn_of_leaks
from runner.assembly.data.sampling import order_data, require_one_order
from runner.assembly.experiment import Components, Experiment, create, make_policy, prepare_model
from runner.assembly.first_weights import (
    FirstWeights,
    check_adapter,
    fingerprinted,
    for_new_run,
    for_stored_run,
    lazy_names,
)
from runner.assembly.frozen import frozen_models
from runner.assembly.metrics import metrics_for
from runner.assembly.placing import REDUCES_EACH_PASS, build_parallel, pass_size, place, trial_size
from runner.assembly.trainer import build_trainer
from runner.assembly.trials.cudnn import choose_benchmark
from runner.assembly.trials.flops import make_throughput
from runner.assembly.trials.language import try_language_model
from runner.assembly.trials.preview import Preview
from runner.assembly.trials.probe import Probe, make_monitor
from runner.assembly.updates import plan_updates, read_updates
from runner.checkpoint.changes import Base
from runner.checkpoint.init_from import warn_of_frozen
from runner.config.clock import Clock
from runner.config.names import builtin_value
from runner.config.run_identity import LEAKS
from runner.engine.debug.anomaly import watch_for_nan
from runner.engine.debug.modes import breakpoints_off
from runner.engine.run import Run
from runner.engine.trainer import Trainer
from runner.engine.validation.monitor import Monitor
from runner.engine.watched_clock import watched
from runner.errors import ConfigError
from runner.introspection.members import read
from runner.loader.order import Order
from runner.optim.lr_multiplier import spare_from_decay
from runner.optim.own_groups import OwnGroups
from runner.optim.schedule import freeze, stage_at
from runner.optim.values import Values, read_values
from runner.parallel.group import Group
from runner.parallel.wrappers import Local, Sharded
from runner.protocols import PolicyMembers
from runner.store.run_dir import RunDir

log = logging.getLogger(__name__)
_LONE_LAYERS = "fsdp_layers"  # the name of a fact in run.json


@dataclass
class Start:
    """Where this process starts: at step 0 of a new run, or at the checkpoint of a resumed one."""

    directory: Path = field(default_factory=Path)
    facts: Mapping[str, Any] = field(default_factory=dict)  # of a run that is being resumed
    checkpoint: dict[str, Any] | None = None
    data: DataCheck | None = None  # None: no fingerprints are taken
    is_shared: bool = False  # Whether longer or shorter jobs of a sweep may reuse this job's steps.

    @property
    def step(self) -> int:
        return self.checkpoint["step"] if self.checkpoint else 0


@dataclass
class Assembly:
    experiment: Experiment
    probe: Probe
    preview: Preview | None = None
    trainer: Trainer | None = None


def assemble(blueprint: Blueprint, group: Group, start: Start, cleanup: ExitStack | None = None) -> Assembly:
    """Every rank calls this. `cleanup` gets what must be closed; without one, only what `plan` shows is made.

    An error inside `group.together()` is raised on all ranks, so that none is left waiting.
    """
    stages = _Stages(blueprint, group, start, cleanup)
    components = stages.create()
    tasks = [components.task]
    if cleanup:
        cleanup.enter_context(traceless_trials(components, tasks))

    with group.together(), stages.breakpoints_off():
        order, clock = order_data(components, start.step)
        lazy = lazy_names(components.model)
        run = stages.prepare(components, clock)
    require_one_order(components, group)

    with group.together():
        first = stages.load_first_weights(components, lazy)
        stages.transform_model(components.model)
        experiment = scheduled(components, order, clock, run.values)
        tasks += [update.task.source for update in experiment.updates if update.task]
        base = stages.freeze(experiment, first, lazy)
        always_frozen = frozenset.intersection(*(frozenset(stage.frozen) for stage in experiment.stages))
        run._ever_trained = {name for name, _ in components.model.named_parameters()} - always_frozen

    probe, parallel = stages.place_or_shard(experiment)

    # All ranks make the same trial runs, because FSDP communicates, and so may a task.
    with group.together(), stages.breakpoints_off():
        monitor = stages.try_out(experiment, probe)
        if cleanup is None:
            nproc = blueprint.settings.launcher.nproc
            warn_about_setup(experiment, {}, nproc if isinstance(nproc, int) else 1)
            return Assembly(experiment, probe)
        choose_benchmark(experiment, group.device)
        throughput = make_throughput(experiment, group, start.step, stages.sharded)
        preview = Preview(probe) if start.step == 0 else None

    # DDP wraps the model only now, so that its hooks see no trial's backward pass.
    parallel = parallel or build_parallel(experiment, group)

    with group.together():
        trainer = build_trainer(experiment, parallel, monitor, group, RunDir(start.directory), throughput, base)
        cleanup.callback(trainer.close)
        warn_about_setup(experiment, trainer.callbacks.named, group.size)
        if start.step == 0 and group.leader and not blueprint.settings.debug.mode:
            experiment.facts.known.pop(LEAKS, None)
            if leaking := warn_of_leaks(experiment, experiment.train, dict(held_out_sets(experiment))):
                experiment.facts.known[LEAKS] = leaking
        if blueprint.settings.debug.mode == "anomaly":
            # Under fp16, a gradient that overflows is how the loss scale is found.
            backward = blueprint.settings.trainer.precision != "fp16"
            cleanup.enter_context(watch_for_nan(parallel.task_module, lambda: run.values.step, backward))
        stages.restore(trainer)
    return Assembly(experiment, probe, preview, trainer)


class _Stages:
    """The stages of `assemble`, in its order."""

    def __init__(self, blueprint: Blueprint, group: Group, start: Start, cleanup: ExitStack | None) -> None:
        self.blueprint, self.settings, self.group, self.start = blueprint, blueprint.settings, group, start
        self.trains = cleanup is not None
        self.on_close = (cleanup or ExitStack()).callback  # A plan undoes nothing.
        is_fsdp = self.settings.trainer.parallel == "fsdp"
        self.sharded = is_fsdp and group.size > 1
        self.deferred = self.sharded or (is_fsdp and not self.trains)  # The model may be too large to hold whole.
        self.breakpoints_off = breakpoints_off if self.settings.debug.mode else nullcontext

    def create(self) -> Components:
        """The task, the data and the model. One rank of each host goes first, so that it alone downloads data."""
        make = self.start.data.make if self.start.data else None
        for first in (True, False):
            with self.group.together():
                if first == self.group.first_on_host:
                    components = create(self.blueprint, self.start.facts, ("train", "val", "test"), make, self.deferred)
        return components

    def prepare(self, components: Components, clock: Clock) -> Run:
        """Give the task its `Run` with the frozen models, and let it prepare the model."""
        start, model, task = self.start, components.model, components.bound_task
        if self.blueprint.augment and components.facts.has_samples:
            self.blueprint.augment.check(components.facts.train[0])
        if start.step > clock.total_steps:
            raise ConfigError(
                f"The run has done {start.step} steps, more than the {clock.total_steps} now asked for. "
                f"Give a greater {self.settings.trainer.length_key}."
            )
        values = read_values(builtin_value(self.blueprint.config, "schedules"), clock, start.step)
        passes = self.settings.trainer.passes
        task.run = Run(model, None, clock, self.group, start.directory, start.step, passes=passes, values=values)
        if start.is_shared:
            task.run.clock = watched(clock, RunDir(start.directory).length_mark)
        is_new, is_accepted = start.checkpoint is None, bool(start.data and start.data.accept)
        task.run.frozen = frozen_models(components, self.group.device, is_new, may_differ=is_new or is_accepted)
        list(task.run.frozen.values())  # Make them now, to fail before the first step and to record their weights.
        prepare_model(components)
        task.metrics = metrics_for(components, components.trial_set, self.sharded)
        if self.blueprint.model.is_given:
            self.on_close(task.release, model)
        return task.run

    def load_first_weights(self, components: Components, lazy: list[str]) -> FirstWeights:
        """Those of `init_from`, then the adapter. A resumed run needs them only if its checkpoint is not whole."""
        checkpoint, first = self.start.checkpoint, FirstWeights()
        if checkpoint is None:
            first = for_new_run(components, lazy)
        elif "base" in checkpoint:
            first = for_stored_run(components, Base.read(checkpoint["base"]))
        elif self.settings.trainer.parallel == "fsdp":
            from runner.assembly.sharding.deferred import skip_first_weights

            skip_first_weights(components.model)
        if first.attached and self.blueprint.model.is_given and not self.sharded:
            self.on_close(first.attached.remove)
        return first

    def transform_model(self, model: nn.Module) -> None:
        trainer = self.settings.trainer
        if trainer.sync_batch_norm and self.group.size > 1:
            from runner.parallel.sync_norm import synchronise_batch_norm

            synchronise_batch_norm(model)
        if trainer.activation_checkpointing is not None:
            from runner.engine.activation_checkpointing.recompute import Recomputing

            self.on_close(Recomputing(model, trainer.activation_checkpointing).remove)

    def freeze(self, experiment: Experiment, first: FirstWeights, lazy: list[str]) -> Base | None:
        """Freeze what is frozen at this step. Returns the base that checkpoints of changes are relative to."""
        freeze(experiment.model, stage_at(experiment.stages, self.start.step))
        warn_of_frozen(first.without_weights, experiment.stages[0].frozen)
        if first.base and self.trains and self.start.checkpoint is None:
            return fingerprinted(experiment, first.base, lazy)
        return first.base

    def place_or_shard(self, experiment: Experiment) -> tuple[Probe, Local | None]:
        """A probe of the model on its device, and FSDP's wrapper if the model is sharded."""
        group = self.group
        if not (self.start.facts or self.start.checkpoint):
            experiment.facts.known[REDUCES_EACH_PASS] = True  # Also without FSDP, which a resume may turn on.
        with group.together(), self.breakpoints_off():
            probe = place(experiment, group, self.deferred)
            if not self.sharded:
                return probe, None
            layers = self._lone_layers(experiment, probe)
        parallel = build_parallel(experiment, group, layers)
        if isinstance(parallel, Sharded):
            probe = Probe(experiment, trial_size(experiment, group.size), group.device, parallel)
        return probe, parallel

    def _lone_layers(self, experiment: Experiment, probe: Probe) -> list[str]:
        """The layers that FSDP gathers on their own. A run keeps its choice, which decides the order of summation."""
        from runner.assembly.sharding.deferred import report
        from runner.assembly.sharding.layers import lone_layers

        report(experiment.model, self.blueprint.model.is_given)
        if self.start.checkpoint:
            return list(self.start.facts.get(_LONE_LAYERS, ()))
        if layers := lone_layers(experiment, probe):
            experiment.facts.known[_LONE_LAYERS] = layers
        return layers

    def try_out(self, experiment: Experiment, probe: Probe) -> Monitor | None:
        """Run one batch, to fail now rather than at the first validation, and to learn which metrics there are."""
        for task in (experiment.bound_task, *(update.task for update in experiment.updates if update.task)):
            try_language_model(probe, task, pass_size(experiment, self.group.size))
        # Under `debug`, a failure is left for a real step, where a breakpoint can look at it.
        probe.try_out(strict=self.trains and not self.settings.debug.mode)
        check_adapter(experiment, probe)
        monitor = make_monitor(experiment, experiment.policy, probe)
        for update in experiment.updates:
            if update.task:
                probe.try_gathering(update.task)
            if update.policy is not experiment.policy:
                make_monitor(experiment, update.policy, probe)
        return monitor

    def restore(self, trainer: Trainer) -> None:
        if checkpoint := self.start.checkpoint:
            trainer.checkpoints.restore(checkpoint)
            if self.settings.ema.decay is not None and trainer.ema and "ema" not in checkpoint["state"]:
                trainer.ema.restart()
                log.info(f"ema.decay: the average begins at the weights after {self.start.step} steps.")


def scheduled(components: Components, order: Order, clock: Clock, values: Values) -> Experiment:
    """Add all that changes with the step: the rates of each parameter group and update, and what is frozen."""
    blueprint, model = components.blueprint, components.model
    groups = blueprint.multiplier.make({"clock": clock})(model)
    freezer, lr = blueprint.freezer.make({"clock": clock}), blueprint.lr
    optimizer: partial[Optimizer] | OwnGroups
    if components.make_optimizer:
        if read_updates(blueprint.config):
            raise ConfigError(
                "updates makes its optimizers from the config, so it cannot use one that a function makes. "
                "Leave out one of the two."
            )
        optimizer = OwnGroups(components.make_optimizer, model, groups, freezer)
        groups, stages, lr = optimizer.groups, optimizer.stages, optimizer.lr
    else:
        groups = spare_from_decay(groups, model) if blueprint.no_decay else groups
        stages, optimizer = freezer(model), bind_optimizer(blueprint.optimizer.node)
    policy = make_policy(blueprint.policy, lr, clock)
    for concern in read(PolicyMembers, policy).concerns():
        log.warning(concern)
    updates = plan_updates(components, clock, policy, groups, stages)
    for concern in values.concerns():
        log.warning(concern)
    return Experiment(
        **vars(components),
        augment=blueprint.augment,
        clock=clock,
        policy=policy,
        groups=groups,
        stages=stages,
        optimizer=optimizer,
        order=order,
        updates=updates,
        values=values,
    )
