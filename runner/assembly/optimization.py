"""The optimizers of a run, and the step that uses them."""

import json
import logging
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.optim import Optimizer

from runner.assembly.data.sampling import order_for
from runner.assembly.experiment import Experiment
from runner.assembly.instantiate import blamed
from runner.config.checks import signature
from runner.data.digests import digest
from runner.engine.callbacks import BeforeUpdate, Callbacks
from runner.engine.ema import Ema
from runner.engine.guard import Guard
from runner.engine.objective import Objective, Update
from runner.engine.optimizer_modes import EvalWeights, has_modes
from runner.engine.passes import Passes
from runner.engine.precision import new_scaler
from runner.engine.run import Run
from runner.engine.step import Step
from runner.errors import ConfigError
from runner.introspection.members import read
from runner.optim.edits.edits import Edits
from runner.optim.edits.groups import GroupEdits
from runner.optim.edits.trainable import TrainableEdits
from runner.optim.hidden_state import HiddenState, inner_optimizers
from runner.optim.optimizer import OptimizerState, make_optimizer, needs_closure, parameters_of
from runner.optim.own_groups import OwnGroups
from runner.optim.schedule import Rates, Schedule, stage_at
from runner.parallel.group import Group
from runner.parallel.wrappers import Local
from runner.protocols import PolicyMembers
from runner.system.internals import is_batch_norm
from runner.tasks.bound_task import BoundTask
from runner.tasks.task_module import sparse_layers
from runner.tensors.sharded import is_sharded

if TYPE_CHECKING:
    from runner.engine.fitting import Fitting
    from runner.parallel.slices.passes import Slices

log = logging.getLogger(__name__)
Parts = dict[str, object]  # what a checkpoint holds, where it is not None


@dataclass
class Optimization:
    optimizers: dict[str, Optimizer]  # by update; empty without `updates`
    schedule: Schedule
    step: Step
    average: Ema | EvalWeights | None
    parts: Parts


def make_schedule(experiment: Experiment) -> Schedule:
    """The optimizers, each with its rates."""
    model, each = experiment.model, []
    for update in experiment.updates:
        with blamed(update.optimizer_part.key, update.optimizer_part.node):
            optimizer = make_optimizer(update.optimizer, update.groups, model)
        each.append(Rates(update.policy, update.groups, optimizer, update.scale, update.name))
    if not each:
        if isinstance(experiment.optimizer, OwnGroups):
            optimizer = experiment.optimizer.make(model)
        else:
            with blamed("optimizer", experiment.blueprint.optimizer.node):
                optimizer = make_optimizer(experiment.optimizer, experiment.groups, model)
        each.append(Rates(experiment.policy, experiment.groups, optimizer))
    first = each[0].optimizer
    return Schedule(experiment.policy, experiment.groups, experiment.stages, model, first, each, experiment.values)


def build_optimization(
    experiment: Experiment, parallel: Local, group: Group, fitting: "Fitting | None"
) -> Optimization:
    settings, trainer, model = experiment.settings, experiment.settings.trainer, experiment.model
    schedule = make_schedule(experiment)
    for rates in schedule.each:
        if experiment.blueprint.closure or needs_closure(rates.optimizer):
            _check_closure(experiment, rates.optimizer)
    objectives, parts = _objectives(experiment, schedule.each, parallel, group)
    passes = Passes(group, trainer.precision, _slices(experiment, group), fitting)
    if fitting and group.size > 1:
        _check_fitting(model)
    order = order_for(experiment, group)
    guard = Guard(settings.guard, model, group, order.batch_size) if settings.guard else None
    if trainer.compile:
        from runner.engine.compiling.step import CompiledStep

        options_vary = bool(experiment.values.sets or read(PolicyMembers, experiment.policy).momentum_at)
        step: Step = CompiledStep(
            objectives, passes, settings.seed, trainer, order.fixed_batch_size, guard, options_vary
        )
    else:
        step = Step(objectives, passes, settings.seed, trainer.clip_grad_norm, guard)
    step.ramp = order.ramp
    average = _average(experiment, [rates.optimizer for rates in schedule.each if has_modes(rates.optimizer)])
    optimizers = {rates.name: rates.optimizer for rates in schedule.each if rates.name}
    return Optimization(optimizers, schedule, step, average, parts | {"guard": guard, "ema": average})


def attach_callbacks(optimization: Optimization, callbacks: Callbacks, run: Run, experiment: Experiment) -> None:
    """Give them their place in the step, and follow what they and the task change in the optimizers."""
    schedule, step, settings, model = optimization.schedule, optimization.step, experiment.settings, experiment.model
    if callbacks.has("before_update"):
        step.before_update = BeforeUpdate(callbacks, run, settings.seed)
    states = [part for part in optimization.parts.values() if isinstance(part, OptimizerState)]
    groups = [GroupEdits(rates, state, model) for rates, state in zip(schedule.each, states, strict=True)]
    parts = experiment.blueprint.callbacks
    starters = {name: part.node for name, part in parts.items() if f"at_start/{name}" in callbacks.calls["at_start"]}
    edits = Edits(
        TrainableEdits(model, stage_at(experiment.stages, run.step)),
        groups,
        settings.checkpoint.attributes,
        digest(json.dumps(starters, sort_keys=True, default=repr)) if starters else "",
    )
    optimization.parts["edits"] = schedule.edits = edits
    in_training = ("before_update", "after_step", "after_validation")
    schedule.expects_edits = step.expects_edits = step.wants_run or any(map(callbacks.has, in_training))
    for method in ("at_start", *in_training):
        callbacks.wrap(method, edits.watching)


def _optimizer_state(experiment: Experiment, optimizer: Optimizer, key: str) -> OptimizerState:
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        log.warning(
            f"{key}: ZeroRedundancyOptimizer keeps a part of its state on each rank, and a checkpoint holds only the "
            "first, so a resume is not exact. Use a plain optimizer with trainer.parallel=fsdp."
        )
    if experiment.settings.checkpoint.attributes:
        return HiddenState(optimizer, experiment.model, key)
    for path in inner_optimizers(optimizer):
        log.warning(
            f"{key}.{path} is an optimizer whose state a resume will not restore. Set checkpoint.attributes=true."
        )
    return OptimizerState(optimizer, experiment.model)


def _objectives(
    experiment: Experiment, each: list[Rates], parallel: Local, group: Group
) -> tuple[list[Objective], Parts]:
    model, task = experiment.model, experiment.bound_task
    scaler = partial(new_scaler, group.device, experiment.settings.trainer.precision)
    if not experiment.updates:
        held = set(parameters_of(each[0].optimizer))
        parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter in held]
        update = Update(each[0].optimizer, parameters, repeats_passes=experiment.blueprint.closure)
        only = Objective("", task, [update], parallel, scaler())
        return [only], {
            "optimizer": _optimizer_state(experiment, each[0].optimizer, "optimizer"),
            "scaler": only.scaler,
        }
    by_name: dict[str, tuple[BoundTask, list[Update]]] = {}
    parts: Parts = {}
    for planned, optimizer in zip(experiment.updates, (rates.optimizer for rates in each), strict=True):
        key = f"updates.{planned.name}.optimizer"
        parts[key] = _optimizer_state(experiment, optimizer, key)
        update = Update(optimizer, parameters_of(optimizer), planned.every, planned.name)
        by_name.setdefault(planned.name if planned.task else "", (planned.task or task, []))[1].append(update)
    objectives = [Objective(name, *own, parallel.another(), scaler()) for name, own in by_name.items()]
    return objectives, parts | {f"updates.{one.name}.scaler": one.scaler for one in objectives}


def _slices(experiment: Experiment, group: Group) -> "Slices | None":
    if not (count := experiment.settings.trainer.slices):
        return None
    from runner.parallel.slices.passes import Slices

    _refuse_sparse(experiment.model, "trainer.slices")
    return Slices(count, experiment.model, group, experiment.settings.seed)


def _check_fitting(model: nn.Module) -> None:
    _refuse_sparse(model, "trainer.accumulate=auto on several ranks")
    for name in (name for name, layer in model.named_modules() if isinstance(layer, nn.SyncBatchNorm)):
        raise ConfigError(
            f"trainer.accumulate=auto: {name} is a SyncBatchNorm, which would wait for ever for a rank that runs "
            "out of memory. Give trainer.accumulate a number."
        )


def _refuse_sparse(model: nn.Module, what: str) -> None:
    for name in sparse_layers(model):
        raise ConfigError(f"{what} cannot sum the sparse gradients of {name}. Make it with sparse=False.")


def _check_closure(experiment: Experiment, optimizer: Optimizer) -> None:
    kind, is_asked = type(optimizer).__name__, experiment.blueprint.closure
    if is_asked and not signature(optimizer.step).parameters:
        raise ConfigError(f"optimizer.closure: {kind}.step takes no closure. Set optimizer.closure=false.")
    if is_asked and any(map(is_sharded, experiment.model.parameters())):
        raise ConfigError(
            "optimizer.closure: an optimizer such as SAM puts the weights back by assigning to `.data`, which does "
            "not reach FSDP's shards. Set trainer.parallel=ddp."
        )
    kind += " with optimizer.closure" if is_asked else ""
    if experiment.updates:
        raise ConfigError(
            f"updates: {kind} evaluates the loss several times in a step, so it cannot be one of several optimizers."
        )
    if experiment.settings.trainer.precision == "fp16":
        raise ConfigError(f"trainer.precision: {kind} cannot scale its loss. Use bf16 or fp32.")
    if experiment.settings.guard and not is_asked:
        raise ConfigError(
            f"guard: {kind} changes the weights within a step, so a step cannot be skipped. Turn guard off."
        )


def _average(experiment: Experiment, with_modes: list[Optimizer]) -> Ema | EvalWeights | None:
    decay, model = experiment.settings.ema.decay, experiment.model
    if not with_modes:
        return None if decay is None else Ema(model, decay)
    kind = type(with_modes[0]).__name__
    if decay is not None:
        raise ConfigError(
            f"ema.decay: {kind} already keeps an average of the weights, which validation uses. Set ema.decay=null."
        )
    if any(is_batch_norm(layer) for layer in model.modules()):
        log.warning(
            f"{kind}: batch norm's running statistics are those of the training weights, not of the scored ones."
        )
    return EvalWeights(model, with_modes)
