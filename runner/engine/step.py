"""One optimizer update."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.engine.empty_pass import no_gradient_if_empty
from runner.engine.guard import Guard
from runner.optim.fused import direct_step, has_direct_kernel
from runner.optim.optimizer import needs_closure
from runner.parallel.gathering import filler_pass
from runner.parallel.group import Group
from runner.parallel.wrappers import Local
from runner.protocols import Batch
from runner.stats.training import Measured
from runner.system.seeding import Stream, derive, mix, reseed
from runner.tasks.bound_task import BoundTask
from runner.tensors.sharded import whole

if TYPE_CHECKING:
    from runner.engine.fitting import Fitting
    from runner.parallel.slices.passes import Slices

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, HALF[precision]) if precision in HALF else nullcontext()


def new_scaler(group: Group, precision: str) -> torch.amp.GradScaler | None:
    return torch.amp.GradScaler(group.device.type) if precision == "fp16" else None


def step_optimizer(optimizer: Optimizer, scaler: torch.amp.GradScaler | None, is_direct: bool) -> None:
    if scaler:
        scaler.step(optimizer)
    elif is_direct:
        direct_step(optimizer)
    else:
        optimizer.step()


def gradient_norm(parameters: Sequence[Tensor]) -> float:
    """Every rank must call this."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    # `get_total_norm` gives the same, and takes as long as a small model's whole update.
    return float(whole(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense))))) if dense else 0.0


class TrainStep:
    def __init__(
        self,
        parallel: Local,
        optimizer: Optimizer,
        group: Group,
        seed: int,
        precision: str = "fp32",
        clip_grad_norm: float | None = None,
    ) -> None:
        self.parallel, self.optimizer, self.group = parallel, optimizer, group
        self.precision, self.clip = precision, clip_grad_norm
        self.scaler = new_scaler(group, precision)
        self.key = derive(seed, Stream.STEP, group.rank)
        self.model = parallel.task_module.model
        self.parameters = list(self.model.parameters())
        self.uses_closure, self.is_direct = needs_closure(optimizer), has_direct_kernel(optimizer)
        self.norm: Tensor | None = None
        self.guard: Guard | None = None
        self.slices: Slices | None = None
        self.fitting: Fitting | None = None
        self.wants_run = parallel.task_module.task.wants_run

    @property
    def clipped_norm(self) -> Tensor | None:
        """The latest gradient's norm, where clipping has computed it anyway."""
        return self.norm if self.clip else None

    def rewire(self) -> None:
        """Follow a change of the frozen set."""
        self.parallel.rewire()
        if self.slices:
            self.slices.rewire()

    def __call__(self, step: int, batch: Batch) -> list[Measured]:
        if self.slices:
            self.slices.begin(step)
        else:
            reseed(mix(self.key, step), self.group.device)
        if self.fitting:
            self.fitting.begin(step)
        return self.update(batch)

    def update(self, batch: Batch) -> list[Measured]:
        """What each pass measured; nothing if the guard leaves the update out."""
        if self.uses_closure:
            return self._line_search(batch)
        if self.guard:
            self.guard.before_passes()
        passes = self._gradients(batch)
        # Under fp16 a gradient that overflows is the scaler's to skip, and how it finds its scale.
        if self.guard:
            if self.guard.rejects(passes, batch.samples, None if self.scaler else self.grad_norm):
                if self.scaler:
                    self.scaler.update(self.scaler.get_scale())
                return []
            self.guard.step_taken()
        step_optimizer(self.optimizer, self.scaler, self.is_direct)
        if self.scaler:
            self.scaler.update()
        return passes

    def grad_norm(self) -> float:
        """The norm of the latest step's gradient, before clipping. Every rank must call this."""
        return gradient_norm(self.parameters) if self.norm is None else float(whole(self.norm))

    def _gradients(self, batch: Batch) -> list[Measured]:
        """Leave the gradients in the parameters, ready for the optimizer."""
        passes = self._backward(batch, self.parallel, self.parameters, self.scaler, self.parallel.task_module.task)
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        self.norm = nn.utils.clip_grad_norm_(self.parameters, self.clip) if self.clip else None
        return passes

    def _backward(
        self,
        batch: Batch,
        parallel: Local,
        parameters: Sequence[Tensor],
        scaler: torch.amp.GradScaler | None,
        task: BoundTask,
    ) -> list[Measured]:
        """Leave the gradient of the global batch's mean loss in the parameters, scaled by `scaler`."""
        if self.slices:
            run_pass = partial(self._pass, parallel, scaler, batch.samples, 1, False)
            return self.slices.backward(batch, run_pass, parameters, task.source)
        parallel.before_passes()
        run_passes = partial(self._passes, batch, parallel, parameters, scaler)
        passes = self.fitting.passes_over(batch, task, run_passes) if self.fitting else run_passes()
        parallel.check_gradients()
        if self._counts and (len(passes) > 1 or self.group.size > 1):
            self._normalise(batch.samples, passes, parameters)
        return passes

    def _passes(
        self, batch: Batch, parallel: Local, parameters: Sequence[Tensor], scaler: torch.amp.GradScaler | None
    ) -> list[Measured]:
        for parameter in parameters:
            parameter.grad = None
        whole_batch = len(batch.parts) == 1 and self.group.size == 1
        passes: list[Measured] = []
        for index, part in enumerate(batch.parts, 1):
            with parallel.accumulating() if index < len(batch.parts) else nullcontext():
                passes.append(self._pass(parallel, scaler, batch.samples, self.group.size, whole_batch, *part))
        return passes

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
        """One forward and backward pass over `samples` of the `total`, whose gradient will be divided by `averaged`."""
        with autocast(self.group.device, self.precision), nullcontext() if samples > 1 else self._few(samples):
            loss, values, count = parallel.forward(part)
        weight, self._counts = samples if count is None or not samples else count, count is not None
        if not whole_batch and (torch.is_tensor(weight) or weight * averaged != total):
            loss = loss * (weight * (averaged / total))
        may_be_empty = not samples or (count is not None and not parallel.task_module.is_finite_when_empty)
        with no_gradient_if_empty(loss, weight) if may_be_empty else nullcontext():
            (scaler.scale(loss) if scaler else loss).backward()
        return values, weight

    @contextmanager
    def _few(self, samples: int) -> Iterator[None]:
        with _running_statistics_for_single_values(self.model), nullcontext() if samples else filler_pass():
            yield

    def _normalise(self, samples: int, passes: list[Measured], parameters: Sequence[Tensor]) -> None:
        """A task's own count (of tokens, say) is known only after the passes, so divide by it now."""
        total = torch.zeros((), device=self.group.device)
        for _, count in passes:
            total += count
        factor = samples / self.group.sum(total).clamp(min=1e-12)
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)

    def _line_search(self, batch: Batch) -> list[Measured]:
        trials = []

        def closure() -> Any:
            trials.append(self._gradients(batch))
            sums = torch.zeros(2, device=self.group.device)
            terms = [(values["loss"] * count if count else 0, count) for values, count in trials[-1]]
            if self.slices:  # Every rank adds them all, in the slices' order.
                shares = self.group.gather([(float(loss), float(count)) for loss, count in terms])
                terms = [term for share in shares for term in share]
            for loss, count in terms:
                sums[0] += loss
                sums[1] += count
            if not self.slices:
                self.group.sum(sums)
            return sums[0] / sums[1]

        self.optimizer.step(closure)
        return trials[0]


@contextmanager
def _running_statistics_for_single_values(model: nn.Module) -> Iterator[None]:
    """Batch norm cannot take the statistics of one value, so such a layer uses its running ones."""
    switched = []

    def switch(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and inputs[0].numel() == inputs[0].shape[1]:
            switched.append(layer.eval())

    layers = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    hooks = [m.register_forward_pre_hook(switch) for m in layers if not isinstance(m, nn.SyncBatchNorm)]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for layer in switched:
            layer.train()
