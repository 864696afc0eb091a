"""From a blueprint to a run that is ready for its next step. Training and `plan` both come through here."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from runner.assembly.blueprint import Blueprint
from runner.assembly.concerns import concerns
from runner.assembly.data.fingerprints import DataCheck
from runner.assembly.data.image_sets import say_how_images_are_read
from runner.assembly.data.sampling import order_data, require_one_order
from runner.assembly.experiment import Components, Experiment, complete, create, scheduled
from runner.assembly.first_weights import (
    FirstWeights,
    check_adapter,
    fingerprinted,
    for_new_run,
    for_stored_run,
    lazy_names,
)
from runner.assembly.metrics import make_metrics
from runner.assembly.placing import REDUCES_EACH_PASS, build_parallel, place, trial_size
from runner.assembly.trainer import build_trainer
from runner.assembly.trials.cudnn import choose_benchmark
from runner.assembly.trials.flops import make_throughput
from runner.assembly.trials.preview import Preview
from runner.assembly.trials.probe import Probe, make_monitor
from runner.assembly.updates import plan_updates
from runner.checkpoint.changes import Base
from runner.checkpoint.init_from import warn_of_frozen
from runner.config.names import builtin_value
from runner.engine.debug.anomaly import watch_for_nan
from runner.engine.debug.modes import breakpoints_off
from runner.engine.run import Run
from runner.engine.trainer import Trainer
from runner.engine.watched_clock import watched
from runner.errors import ConfigError
from runner.introspection.members import idle_members, stray_parameters
from runner.optim.schedule import freeze, stage_at
from runner.optim.values import read_values
from runner.parallel.group import Group
from runner.parallel.wrappers import Sharded
from runner.store.run_dir import RunDir

log = logging.getLogger(__name__)
T = TypeVar("T")
_LONE_LAYERS = "fsdp_layers"  # a fact


@dataclass
class Start:
    """Where a process takes the run up."""

    directory: Path = field(default_factory=Path)
    facts: Mapping[str, Any] = field(default_factory=dict)  # of a run that is being resumed
    checkpoint: dict[str, Any] | None = None
    data: DataCheck | None = None  # None: no fingerprints are taken
    is_shared: bool = False  # Jobs of other lengths may take these steps for their own.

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
    """Every rank calls this. `cleanup` gets what must be closed; without one, only what `plan` shows is made."""
    settings = blueprint.settings
    sharded = settings.trainer.parallel == "fsdp" and group.size > 1
    trial_runs = breakpoints_off if settings.debug.mode else nullcontext

    # Create. One rank of each host goes first, so that it alone downloads or prepares data.
    make = start.data.make if start.data else None
    in_pieces = sharded or (settings.trainer.parallel == "fsdp" and cleanup is None)
    splits = ("train", "val", "test")
    components = _first_on_host_first(group, lambda: create(blueprint, start.facts, splits, make, in_pieces))
    with group.together(), trial_runs():
        clock = order_data(components, start.step)
        _check_start(components, start, clock.total_steps)
        run = Run(components.model, None, clock, group, start.directory, start.step, passes=settings.trainer.passes)
        run.clock = watched(clock, RunDir(start.directory).length_mark) if start.is_shared else clock
        run.values = read_values(builtin_value(blueprint.config, "schedules"), clock, start.step)
        components.bound_task.run = run
        lazy = lazy_names(components.model)
        complete(components)
        components.bound_task.metrics = make_metrics(components.config, components.facts)
        if cleanup is not None and blueprint.model.is_given:
            cleanup.callback(components.bound_task.release, components.model)
    require_one_order(components, group)

    with group.together():
        # First weights, and the adapter.
        first = _first_weights(components, start, lazy)
        if cleanup is not None and first.attached and blueprint.model.is_given and not sharded:
            cleanup.callback(first.attached.remove)

        # Model transforms.
        if settings.trainer.sync_batch_norm and group.size > 1:
            from runner.parallel.sync_norm import synchronise_batch_norm

            synchronise_batch_norm(components.model)
        if settings.trainer.activation_checkpointing is not None:
            from runner.engine.activation_checkpointing.recompute import Recomputing

            recomputing = Recomputing(components.model, settings.trainer.activation_checkpointing)
            if cleanup is not None:
                cleanup.callback(recomputing.remove)

        # Groups, rates and what is frozen.
        experiment = scheduled(components, clock)
        experiment.updates, experiment.values = plan_updates(experiment), run.values
        for concern in run.values.concerns():
            log.warning(concern)
        freeze(experiment.model, stage_at(experiment.stages, start.step))
        warn_of_frozen(first.without_weights, experiment.stages[0].frozen)
        if first.base and cleanup is not None and start.checkpoint is None:
            first.base = fingerprinted(experiment, first.base, lazy)

    # Place or shard.
    if not (start.facts or start.checkpoint):
        experiment.facts.known[REDUCES_EACH_PASS] = True  # Also without FSDP, which a resume may turn on.
    with group.together(), trial_runs():
        probe = place(experiment, group, in_pieces)
        layers = _prepare_sharding(experiment, probe, start) if sharded else []
    parallel = build_parallel(experiment, group, layers) if sharded else None
    if isinstance(parallel, Sharded):
        probe = Probe(experiment, trial_size(experiment, group.size), group.device, parallel)

    # Trial runs. All ranks make the same ones, because FSDP communicates, and so may a task.
    with group.together(), trial_runs():
        # Under `debug`, a failure is left for a real step, where a breakpoint can look at it.
        probe.try_out(strict=cleanup is not None and not settings.debug.mode)
        check_adapter(experiment, probe)
        monitor = make_monitor(experiment, experiment.policy, probe)
        for update in experiment.updates:
            if update.task:
                probe.try_gathering(update.task)
            if update.policy is not experiment.policy:
                make_monitor(experiment, update.policy, probe)
        if cleanup is None:
            nproc = settings.launcher.nproc
            warn_about_setup(experiment, {}, nproc if isinstance(nproc, int) else 1)
            return Assembly(experiment, probe)
        choose_benchmark(experiment, group.device)
        throughput = make_throughput(experiment, group, start.step, sharded)
        preview = Preview(probe) if start.step == 0 else None

    # DDP comes only now, so that its hooks see no trial's backward pass.
    parallel = parallel or build_parallel(experiment, group)

    with group.together():
        # The optimizer, and the loop around it.
        trainer = build_trainer(experiment, parallel, monitor, group, RunDir(start.directory), throughput, first.base)
        cleanup.callback(trainer.close)
        warn_about_setup(experiment, trainer.callbacks.named, group.size)
        if settings.debug.mode == "anomaly":
            # Under fp16, a gradient that overflows is how the loss scale is found.
            backward = settings.trainer.precision != "fp16"
            cleanup.enter_context(watch_for_nan(parallel.task_module, lambda: run.values.step, backward))

        # Restore.
        if start.checkpoint:
            trainer.checkpoints.restore(start.checkpoint)
            if settings.ema.decay is not None and trainer.ema and "ema" not in start.checkpoint["state"]:
                trainer.ema.restart()
                log.info(f"ema.decay: the average begins at the weights after {start.step} steps.")
    return Assembly(experiment, probe, preview, trainer)


def _first_on_host_first(group: Group, make: Callable[[], T]) -> T:
    for first in (True, False):
        with group.together():
            if first == group.first_on_host:
                made = make()
    return made


def _first_weights(components: Components, start: Start, lazy: list[str]) -> FirstWeights:
    if start.checkpoint is None:
        return for_new_run(components, lazy)
    if "base" in start.checkpoint:
        return for_stored_run(components, Base.read(start.checkpoint["base"]))
    if components.settings.trainer.parallel == "fsdp":
        from runner.assembly.sharding.pieces import skip_first_weights

        skip_first_weights(components.model)
    return FirstWeights()


def _prepare_sharding(experiment: Experiment, probe: Probe, start: Start) -> list[str]:
    """Gives the layers to gather on their own. A run keeps its choice, which decides the order of summation."""
    from runner.assembly.sharding.layers import lone_layers
    from runner.assembly.sharding.pieces import report

    report(experiment.model, experiment.blueprint.model.is_given)
    if start.checkpoint:
        return list(start.facts.get(_LONE_LAYERS, ()))
    if layers := lone_layers(experiment, probe):
        experiment.facts.known[_LONE_LAYERS] = layers
    return layers


def _check_start(components: Components, start: Start, total_steps: int) -> None:
    if components.blueprint.augment:
        components.blueprint.augment.check(components.facts.train[0])
    if start.step > total_steps:
        raise ConfigError(
            f"The run has done {start.step} steps, more than the {total_steps} now asked for. "
            f"Give a greater {components.settings.trainer.length_key}."
        )


def warn_about_setup(experiment: Experiment, callbacks: Mapping[str, object], ranks: int) -> None:
    components: dict[str, tuple[str, object]] = {
        "task.evaluator": ("evaluator", experiment.bound_task.evaluator().source),
        "model": ("model", experiment.model),
        "data.train": ("data set", experiment.train),
        "lr_policy": ("policy", experiment.policy),
    }
    tasks = {"task": experiment.task} | {f"updates.{u.name}.task": u.task.source for u in experiment.updates if u.task}
    components |= {key: ("task", task) for key, task in tasks.items()}
    for warning in idle_members(components | {f"callbacks.{k}": ("callback", c) for k, c in callbacks.items()}):
        log.warning(warning)
    say_how_images_are_read(experiment.blueprint.data["train"], experiment.train)
    for concern in concerns(experiment, ranks):
        log.warning(concern)
    for where in (found for key, task in tasks.items() for found in stray_parameters(task, experiment.model, key)):
        log.warning(
            f"{where} has trainable parameters, which runner neither trains, saves nor keeps equal across ranks. "
            "Put them in the model, or freeze them with requires_grad_(False)."
        )
