"""`trainer.compile`: one graph for a small model's whole step, else one for each pass, else the model alone."""

import logging
from functools import lru_cache
from typing import Any

import torch
import torch._dynamo
from torch import Tensor

from runner.config.checks import Auto
from runner.engine.compiling.model_alone import compile_for_training
from runner.engine.compiling.pass_graph import PassGraph
from runner.engine.compiling.shapes import shapes_of
from runner.engine.compiling.step_graph import StepGraph
from runner.engine.compiling.tracing import Unfit
from runner.engine.compiling.update_rules import rule_for
from runner.engine.step import TrainStep
from runner.errors import RunError
from runner.parallel.averaged import Averaged
from runner.parallel.group import BUCKET_BYTES
from runner.parallel.wrappers import Local, Replicated, Sharded
from runner.protocols import Batch
from runner.stats.training import Measured

log = logging.getLogger(__name__)
_SMALL = 2**20  # parameters. With more, the update is better left out, so that jobs with other options share the graph.
_TRACING = (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit, Unfit)


class CompiledStep(TrainStep):
    def __init__(
        self,
        *arguments: Any,
        batch_size: int | None,
        accumulate: int | Auto = 1,
        guarded: bool = False,
        varying: bool = False,
        sliced: bool = False,
        recomputes: bool = False,
        pass_graphs: bool = True,  # False for a run that began without them, whose bits they would change
        cuda_graphs: bool | Auto = "auto",
    ) -> None:
        super().__init__(*arguments)
        self.batch_size, self.cuda_graphs = batch_size, cuda_graphs
        self.step_graph: StepGraph | None = None
        self.shapes: object = None  # of the batches that it has had
        is_plain = not (self.group.size > 1 or accumulate != 1 or guarded or varying or self.scaler or not batch_size)
        is_small = sum(parameter.numel() for parameter in self.parameters) <= _SMALL
        self.with_update = is_plain and bool(rule_for(self.optimizer)) and (is_small or not pass_graphs)
        self.graph: PassGraph | None = None
        self.whole = True
        parallel, is_ddp = self.parallel, isinstance(self.parallel, Replicated)
        # With more than one bucket, DDP sends some gradients while an accelerator computes the others.
        is_large = self.group.device.type != "cpu" and sum(p.nbytes for p in self.parameters) > BUCKET_BYTES
        is_ddp = is_ddp and not isinstance(parallel, Averaged)
        obstacles = {
            "trainer.slices splits the step": sliced,
            "FSDP gathers the weights block by block": isinstance(parallel, Sharded),
            "DDP averages a large model's gradients during the backward pass": is_ddp and is_large,
            "DDP looks for unused parameters": isinstance(parallel, Replicated) and parallel.find_unused_parameters,
            "some gradients are sparse": any(getattr(layer, "sparse", False) for layer in self.model.modules()),
            "batch norm is synchronised": is_ddp and _has(self.model, torch.nn.SyncBatchNorm),
            "the task takes `run`, which changes with every step": self.wants_run,
            "trainer.activation_checkpointing recomputes": recomputes,
            "the run began with an earlier release, which did so": not (pass_graphs or self.with_update),
        }
        if reason := next((reason for reason, applies in obstacles.items() if applies), None):
            self._model_alone(reason)
        elif is_ddp:
            self.parallel = Averaged(parallel.task_module, self.group)

    def rewire(self) -> None:
        super().rewire()
        self.graph = self.step_graph = None

    def update(self, batch: Batch) -> list[Measured]:
        # An epoch's short last batch is not worth a graph of its own.
        if self.with_update and 1 < batch.samples == self.batch_size and (measured := self._step(*batch.parts[0])):
            return [measured]
        try:
            return super().update(batch)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise RunError(
                f"torch.compile failed: {_reason(error)}\n"
                "On a CPU it needs a C++ compiler, such as g++. trainer.compile=false does without."
            ) from error

    def _step(self, part: Any, samples: int) -> Measured | None:
        """None if the step is still to do."""
        shapes, is_new = shapes_of((part,)), self.step_graph is None
        if self.shapes not in (None, shapes):
            self.with_update = False
            return None
        try:
            arguments = (self.parallel.task_module, self.optimizer, part, self.group.device, self.precision, self.clip)
            self.shapes, self.step_graph = shapes, self.step_graph or StepGraph(*arguments, self.cuda_graphs)
            values, count, self.norm = self.step_graph(part)
        except _TRACING as error:  # Nothing has run yet.
            self._model_alone(_reason(error))
            return None
        if is_new:
            log.info("Compiled the whole step as one graph.")
        return values, samples if count is None else count

    def _pass(
        self,
        parallel: Local,
        scaler: torch.amp.GradScaler | None,
        total: int,
        averaged: int,
        whole_batch: bool,
        part: Any,
        samples: int,
    ) -> Measured:
        if self.whole and samples > 1 and self.batch_size in (total, None):
            device, is_new = self.group.device, self.graph is None
            try:
                graph = self.graph = self.graph or PassGraph(
                    parallel.task_module, part, device, self.precision, self.cuda_graphs
                )
                scale = scaler.scale(_constant(1.0, device)) if scaler else None
                share = None if whole_batch else _constant((1 if graph.counts else samples) * averaged / total, device)
                values, count = graph(part, scale, share)
            except _TRACING as error:  # Nothing has run yet.
                self._model_alone(_reason(error))
            else:
                if is_new:
                    log.info("Compiled the forward and backward pass as one graph.")
                self._counts = count is not None
                return values, samples if count is None else count
        return super()._pass(parallel, scaler, total, averaged, whole_batch, part, samples)

    def _model_alone(self, reason: str) -> None:
        log.info(f"Compiling the model alone, not the whole step: {reason}.")
        self.whole = self.with_update = False
        compile_for_training(self.model)


@lru_cache(maxsize=256)
def _constant(value: float, device: torch.device) -> Tensor:
    """As a tensor, so that another value compiles nothing."""
    return torch.tensor(value, device=device)


def _has(model: torch.nn.Module, kind: type) -> bool:
    return any(isinstance(layer, kind) for layer in model.modules())


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
