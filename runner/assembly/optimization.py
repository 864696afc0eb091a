"""The optimizers of a run, and the step that uses them."""

import logging
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from runner.assembly.data.sampling import order_for
from runner.assembly.experiment import Experiment
from runner.assembly.instantiate import blamed
from runner.engine.ema import Ema
from runner.engine.guard import Guard
from runner.engine.optimizer_modes import EvalWeights, has_modes
from runner.engine.step import TrainStep
from runner.engine.updates import Pass, Update, Updates
from runner.errors import ConfigError
from runner.introspection.members import read
from runner.optim.optimizer import OptimizerState, make_optimizer, needs_closure
from runner.optim.schedule import Rates, Schedule
from runner.parallel.group import Group
from runner.parallel.wrappers import Local
from runner.protocols import PolicyMembers
from runner.tasks.bound_task import BoundTask

log = logging.getLogger(__name__)
Parts = dict[str, object]  # what a checkpoint holds, where it is not None


@dataclass
class Optimization:
    optimizers: dict[str, Optimizer]  # by update; empty without `updates`
    schedule: Schedule
    step: TrainStep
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
        with blamed("optimizer", experiment.blueprint.optimizer.node):
            optimizer = make_optimizer(experiment.optimizer, experiment.groups, model)
        each.append(Rates(experiment.policy, experiment.groups, optimizer))
    first = each[0].optimizer
    return Schedule(experiment.policy, experiment.groups, experiment.stages, model, first, each, experiment.values)


def build_optimization(experiment: Experiment, parallel: Local, group: Group) -> Optimization:
    settings, model, schedule = experiment.settings, experiment.model, make_schedule(experiment)
    each = schedule.each
    step, parts = (_several if experiment.updates else _one)(experiment, each, parallel, group)
    if settings.trainer.slices:
        from runner.parallel.slices.passes import Slices

        _refuse_sparse(model, "trainer.slices")
        step.slices = Slices(settings.trainer.slices, model, group, settings.seed)
    if settings.trainer.accumulate == "auto" and group.size > 1:
        _refuse_sparse(model, "trainer.accumulate=auto on several ranks")
        for name in (name for name, layer in model.named_modules() if isinstance(layer, nn.SyncBatchNorm)):
            raise ConfigError(
                f"trainer.accumulate=auto: {name} is a SyncBatchNorm, which would wait for ever for a rank that runs "
                "out of memory. Give trainer.accumulate a number."
            )
    if settings.guard:
        step.guard = Guard(settings.guard, model, group, order_for(experiment, group).batch_size)
    for rates in each:
        if needs_closure(rates.optimizer):
            _check_line_search(experiment, type(rates.optimizer).__name__)
    average = _average(experiment, [rates.optimizer for rates in each if has_modes(rates.optimizer)])
    optimizers = {rates.name: rates.optimizer for rates in each if rates.name}
    return Optimization(optimizers, schedule, step, average, parts | {"guard": step.guard, "ema": average})


def _one(experiment: Experiment, each: list[Rates], parallel: Local, group: Group) -> tuple[TrainStep, Parts]:
    settings, trainer, optimizer = experiment.settings, experiment.settings.trainer, each[0].optimizer
    arguments = (parallel, optimizer, group, settings.seed, trainer.precision, trainer.clip_grad_norm)
    if trainer.compile:
        from runner.engine.compiling.step import CompiledStep

        step: TrainStep = CompiledStep(
            *arguments,
            batch_size=order_for(experiment, group).fixed_batch_size,
            accumulate=trainer.accumulate,
            cuda_graphs=trainer.cuda_graphs,
            guarded=bool(settings.guard),
            varying=bool(experiment.values.sets or read(PolicyMembers, experiment.policy).momentum_at),
            pass_graphs=experiment.facts.get("pass_graphs", True),
            sliced=bool(trainer.slices),
            recomputes=trainer.activation_checkpointing is not None,
        )
    else:
        step = TrainStep(*arguments)
    return step, {"optimizer": OptimizerState(optimizer, experiment.model), "scaler": step.scaler}


def _several(experiment: Experiment, each: list[Rates], parallel: Local, group: Group) -> tuple[TrainStep, Parts]:
    settings, trainer, model = experiment.settings, experiment.settings.trainer, experiment.model
    by_pass: dict[str, tuple[BoundTask, list[Update]]] = {}
    parts: Parts = {}
    for planned, optimizer in zip(experiment.updates, (rates.optimizer for rates in each), strict=True):
        parts[f"updates.{planned.name}.optimizer"] = OptimizerState(optimizer, model)
        name, task = (planned.name, planned.task) if planned.task else ("", experiment.bound_task)
        by_pass.setdefault(name, (task, []))[1].append(Update(planned.name, optimizer, planned.every))
    passes = [Pass(name, task, updates, parallel.another()) for name, (task, updates) in by_pass.items()]
    step = Updates(passes, group, settings.seed, trainer.precision, trainer.clip_grad_norm)
    if trainer.compile:
        from runner.engine.compiling.model_alone import compile_for_updates

        compile_for_updates(model, in_parts=any(by_pass))
    return step, parts | {f"updates.{one.name}.scaler": one.scaler for one in passes}


def _refuse_sparse(model: nn.Module, what: str) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            raise ConfigError(f"{what} cannot sum the sparse gradients of {name}. Make it with sparse=False.")


def _check_line_search(experiment: Experiment, kind: str) -> None:
    if experiment.updates:
        raise ConfigError(f"updates: {kind} runs the task again and again, so it cannot be one of several optimizers.")
    if experiment.settings.trainer.precision == "fp16":
        raise ConfigError(f"trainer.precision: {kind} cannot scale its loss. Use bf16 or fp32.")
    if experiment.settings.guard:
        raise ConfigError(f"guard: {kind} moves the weights while it searches. Turn guard off.")


def _average(experiment: Experiment, with_modes: list[Optimizer]) -> Ema | EvalWeights | None:
    decay, model = experiment.settings.ema.decay, experiment.model
    if not with_modes:
        return None if decay is None else Ema(model, decay)
    kind = type(with_modes[0]).__name__
    if decay is not None:
        raise ConfigError(f"ema.decay: {kind} keeps an average of its own, which is scored. Set ema.decay=null.")
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        log.warning(
            f"{kind}: batch norm's running statistics are those of the training weights, not of the scored ones."
        )
    return EvalWeights(model, with_modes)
