"""`trainer.compile`: one graph for a small model's whole step, else one for each pass, else the model alone."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from runner.config.batches import Ramp
from runner.config.settings import TrainerSettings
from runner.engine.compiling.graphs import PassGraph, StepGraph, Values
from runner.engine.compiling.model_alone import compile_for_training
from runner.engine.compiling.shapes import ByShape, shapes_of
from runner.engine.compiling.tracing import TRACING_ERRORS, CompilerFailed
from runner.engine.compiling.update_rules import OPTIONS, rule_for
from runner.engine.guard import Guard
from runner.engine.objective import Objective
from runner.engine.passes import Passes
from runner.engine.step import Step
from runner.errors import RunError, first_line
from runner.parallel.averaged import Averaged
from runner.parallel.group import BUCKET_BYTES
from runner.parallel.wrappers import Replicated, Sharded
from runner.protocols import Batch
from runner.stats.training import Measured
from runner.tasks.task_module import sparse_layers

log = logging.getLogger(__name__)
_SMALL = 2**20  # parameters. With more, the update is better left out, so that jobs with other options share the graph.


class CompiledStep(Step):
    passes: "CompiledPasses"

    def __init__(
        self,
        objectives: Sequence[Objective],
        passes: Passes,
        seed: int,
        trainer: TrainerSettings,
        batch_size: int | None,
        guard: Guard | None = None,
        options_vary: bool = False,
    ) -> None:
        """`batch_size` is None where it varies. `options_vary`: an optimizer's option other than its rate does."""
        first = objectives[0]
        reason = _obstacle(objectives, passes, trainer)
        if not reason and type(first.parallel) is Replicated:  # A graph's gradients do not pass DDP's hooks.
            objectives = [replace(first, parallel=Averaged(first.parallel.task_module, passes.group))]
        super().__init__(objectives, CompiledPasses(passes, trainer, batch_size), seed, trainer.clip_grad_norm, guard)
        if reason:
            self.passes.compile_model_alone(objectives, reason)
        is_plain = not (self.group.size > 1 or trainer.accumulate != 1 or guard or options_vary or first.scaler)
        is_small = sum(parameter.numel() for parameter in self.parameters) <= _SMALL
        self.with_update = is_plain and is_small and bool(rule_for(first.updates[0].optimizer))
        self.first_options = self._options() if self.with_update else []
        self.graph: StepGraph | None = None
        self.shapes: object = None  # of the batches that the graph has had

    def rewire(self) -> None:
        super().rewire()
        self.graph, self.with_update = (
            None,
            self.with_update and bool(rule_for(self.objectives[0].updates[0].optimizer)),
        )

    def follow(self, ramp: Ramp) -> None:
        """Each batch size is compiled as if it were the first, since for a process that resumes there it is."""
        super().follow(ramp)
        size = ramp.size(self.number)
        if self.passes.batch_size != size:
            self.passes.batch_size, self.graph, self.shapes = size, None, None
            self.passes.forget()

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        in_one_graph, self.passes.in_one_graph = self.passes.in_one_graph, False
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.passes.in_one_graph = in_one_graph

    def update(self, batch: Batch) -> list[Measured]:
        # An epoch's short last batch is not worth a graph of its own.
        is_full = 1 < batch.samples == self.passes.batch_size
        # The step's graph has no place for `before_update`, and updates every parameter that has a gradient.
        is_whole = self.with_update and not (self.before_update or self.objectives[0].others)
        # Its options are constants. Each other value would need a graph of its own.
        is_whole = is_whole and not (self.expects_edits and self._options() != self.first_options)
        if is_whole and is_full and self.passes.in_one_graph and (measured := self._in_graph(*batch.parts[0])):
            return [measured]
        try:
            return super().update(batch)
        except CompilerFailed as error:
            raise RunError(
                f"torch.compile failed: {first_line(error)}\n"
                "On a CPU it needs a C++ compiler, such as g++. Set trainer.compile=false to train without compiling."
            ) from error

    def _options(self) -> list[list[object]]:
        groups = self.objectives[0].updates[0].optimizer.param_groups
        return [[copy.copy(group.get(name)) for name in OPTIONS] for group in groups]

    def _in_graph(self, part: object, samples: int) -> Measured | None:
        """None if the step is still to do."""
        shapes, graph = shapes_of((part,)), self.graph
        if self.shapes not in (None, shapes):
            self.with_update = False
            return None
        try:
            if graph is None:
                optimizer = self.objectives[0].updates[0].optimizer
                graph = StepGraph(self.task_module, part, self.group.device, self.passes.trainer, optimizer)
            values, norm = graph(part)
        except TRACING_ERRORS as error:  # Nothing has run yet.
            self.passes.compile_model_alone(self.objectives, first_line(error))
            return None
        if self.graph is None:
            log.info("Compiled the whole step as one graph.")
        self.graph, self.shapes, self.norms = graph, shapes, [norm]
        return _measured(values, samples)


class CompiledPasses(Passes):
    def __init__(self, eager: Passes, trainer: TrainerSettings, batch_size: int | None) -> None:
        super().__init__(eager.group, eager.precision, eager.slices, eager.fitting)
        self.trainer, self.batch_size, self.in_one_graph = trainer, batch_size, True
        self.graph: PassGraph | None = None
        self.modules: list[ByShape] = []  # that are compiled alone

    def rewire(self) -> None:
        super().rewire()
        self.graph = None

    def forget(self) -> None:
        """Drop all compiled code, and the shapes that it has seen."""
        self.graph = None
        for compiled in self.modules:
            compiled.forget()
        torch.compiler.reset()

    def compile_model_alone(self, objectives: Sequence[Objective], reason: str) -> None:
        """An update's own task calls the model's children rather than the model, so then each child is compiled."""
        model = objectives[0].parallel.task_module.model
        children = [child for child in model.children() if next(child.parameters(), None) is not None]
        in_parts = children and any(objective.name for objective in objectives)
        log.info(
            f"Compiling {'each child of the model' if in_parts else 'the model'} alone, not the whole step: {reason}."
        )
        self.in_one_graph = False
        self.modules += [compile_for_training(module) for module in (children if in_parts else [model])]

    def _pass(self, objective: Objective, total: int, ranks: int | None, part: object, samples: int) -> Measured:
        if self.in_one_graph and samples > 1 and self.batch_size in (total, None):
            device, scaler = self.group.device, objective.scaler
            weight, share = (_constant(samples, device), _constant(ranks / total, device)) if ranks else (None, None)
            try:
                graph = self.graph or PassGraph(objective.parallel.task_module, part, device, self.trainer)
                values = graph(part, (weight, share, scaler.scale(_constant(1, device)) if scaler else None))
            except TRACING_ERRORS as error:  # Nothing has run yet.
                self.compile_model_alone([objective], first_line(error))
            else:
                if self.graph is None:
                    log.info("Compiled the forward and backward pass as one graph.")
                self.graph, self.task_counts = graph, "" in values
                return _measured(values, samples)
        return super()._pass(objective, total, ranks, part, samples)


def _obstacle(objectives: Sequence[Objective], passes: Passes, trainer: TrainerSettings) -> str | None:
    """Why a pass cannot be one graph, as far as that is known before tracing it."""
    first, parallel = objectives[0], objectives[0].parallel
    model, is_ddp = parallel.task_module.model, type(parallel) is Replicated
    # With more than one bucket, DDP sends some gradients while an accelerator computes the others.
    is_large = passes.group.device.type != "cpu" and sum(p.nbytes for p in model.parameters()) > BUCKET_BYTES
    obstacles = {
        "it has several updates": len(objectives) > 1 or first.name or [u.every for u in first.updates] != [1],
        "optimizer.closure lets the optimizer replace the weights' memory": first.updates[0].repeats_passes,
        "trainer.slices splits the step": passes.slices,
        "FSDP gathers the weights block by block": isinstance(parallel, Sharded),
        "DDP averages a large model's gradients during the backward pass": is_ddp and is_large,
        "DDP looks for unused parameters": isinstance(parallel, Replicated) and parallel.find_unused_parameters,
        "some gradients are sparse": sparse_layers(model),
        "batch norm is synchronised": is_ddp and any(isinstance(m, torch.nn.SyncBatchNorm) for m in model.modules()),
        "the task takes `run`, which changes with every step": first.task.wants_run,
        "task.chunked picks out the scored positions": getattr(first.task.source, "chunked_head", None),
        "trainer.activation_checkpointing recomputes": trainer.activation_checkpointing is not None,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _measured(values: Values, samples: int) -> Measured:
    count = values.pop("", samples)
    return values, count  # type: ignore[return-value]


@lru_cache(maxsize=256)
def _constant(value: float, device: torch.device) -> Tensor:
    """As a tensor, so that another value compiles nothing."""
    return torch.tensor(float(value), device=device)
