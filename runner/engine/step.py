"""One training step. Each objective that is due gets its passes, and then its optimizers update the weights."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from runner.config.batches import Ramp
from runner.engine.guard import WINDOW, Guard
from runner.engine.objective import Objective, Update
from runner.engine.passes import Passes
from runner.optim.optimizer import needs_closure
from runner.protocols import Batch
from runner.stats.training import Measured
from runner.system.seeding import Stream, derive, mix, reseed
from runner.tensors.sharded import whole


def gradient_norm(parameters: Sequence[Tensor]) -> float:
    """Every rank must call this."""
    return float(whole(_norm_on_device(parameters)))


def _norm_on_device(parameters: Sequence[Tensor]) -> Tensor:
    gradients = [p.grad for p in parameters if p.grad is not None]
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    # `get_total_norm` gives the same, and takes as long as a small model's whole update.
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense))) if dense else torch.zeros(())


class Step:
    def __init__(
        self,
        objectives: Sequence[Objective],
        passes: Passes,
        seed: int,
        clip_grad_norm: float | None = None,
        guard: Guard | None = None,
    ) -> None:
        self.objectives, self.passes, self.clip, self.guard = objectives, passes, clip_grad_norm, guard
        self.group, self.task_module = passes.group, objectives[0].parallel.task_module
        self.key = derive(seed, Stream.STEP, self.group.rank)
        self.parameters = list(self.task_module.parameters())
        self.wants_run = self.task_module.task.wants_run or any(each.task.wants_run for each in objectives)
        first = objectives[0].updates[0]  # An optimizer with a closure is always the only one.
        self.begins_in_closure = needs_closure(first.optimizer) and not first.repeats_passes
        self.before_update: Callable[[int, Sequence[Update]], None] | None = None  # gets the step and what is due
        self.expects_edits = False  # Users' code may change the optimizers' options between steps.
        self.watchers: list[Callable[[int, Batch], AbstractContextManager[None]]] = []  # each around every step
        self.on_gradients: list[Callable[[Objective], None]] = []  # They get them before callbacks and clipping.
        self.ramp: Ramp | None = None  # if the batch size changes
        self.number = 0
        self.norms: list[Tensor] = []  # of the latest step's gradients before clipping, where those were computed
        self.is_logged: Callable[[int], bool] = lambda step: False  # whether a log line may need that step's norm
        self._norms_to_log: list[Tensor] = []  # of such a step, without clipping

    def rewire(self) -> None:
        """Follow a change of the frozen set."""
        self.passes.rewire()
        for objective in self.objectives:
            objective.rewire()

    def __call__(self, step: int, batch: Batch) -> list[Measured]:
        """Seed the step's randomness, and make its updates."""
        self.number = step
        if self.ramp:
            self.follow(self.ramp)
        if self.passes.slices:
            self.passes.slices.begin(step)
        else:
            reseed(mix(self.key, step), self.group.device)
        if self.passes.fitting:
            self.passes.fitting.begin(step)
        if not self.watchers:
            return self.update(batch)
        with ExitStack() as stack:
            for watcher in self.watchers:
                stack.enter_context(watcher(step, batch))
            return self.update(batch)

    def follow(self, ramp: Ramp) -> None:
        """Get ready for this step's batch size."""
        if self.guard:  # While it remembers the losses of larger batches, those of smaller ones may scatter more.
            self.guard.batch_size = max(ramp.size(self.number), ramp.size(max(self.number - WINDOW, 0)))

    def eagerly(self) -> AbstractContextManager[object]:
        """Inside, no compiled code runs, so that hooks on the layers see all passes."""
        return nullcontext()

    def update(self, batch: Batch) -> list[Measured]:
        """Returns what each pass measured, or nothing if the guard leaves an update out."""
        measured: list[Measured] = []
        self.norms, self._norms_to_log = [], []
        if self.guard:
            self.guard.left_out = False
        if len(self.objectives) > 1:  # Or the norm of this step's gradient would count those of the step before.
            self.task_module.zero_grad()
        for objective in self.objectives:
            if not (due := [update for update in objective.active if self.number % update.every == 0]):
                objective.zero_grad()
            elif not (found := self._optimize(objective, due, batch)):
                return []
            elif objective.name:
                measured += [({f"{objective.name}/{k}": v for k, v in values.items()}, n) for values, n in found]
            else:
                measured += found
        return measured or [({}, 0)]  # A step on which nothing is due has not been left out.

    @property
    def clipped_norm(self) -> Tensor | None:
        """The latest gradient's norm, where clipping has computed it anyway."""
        return self._norm() if self.clip and self.norms else None

    def grad_norm(self) -> float:
        """The norm of the latest step's gradient, before clipping. Every rank must call this."""
        return float(whole(self._norm())) if self.norms else gradient_norm(self.parameters)

    def logged_norm(self) -> float | None:
        """As `grad_norm`, but None unless it was measured before the update. Every rank must call this."""
        norms = self.norms or self._norms_to_log
        return math.hypot(*(float(whole(norm)) for norm in norms)) if norms else None

    def _norm(self) -> Tensor:
        norms = self.norms
        return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack([whole(n) for n in norms]))

    def _optimize(self, objective: Objective, due: list[Update], batch: Batch) -> list[Measured]:
        if self.begins_in_closure:
            return self._step_with_closure(objective, due, batch)[0]
        guard, scaler = self.guard, objective.scaler
        if guard:
            guard.before_passes()
        measured = self._gradients(objective, due, batch)
        if not self.before_update:  # Then the guard can use the norm that clipping computes.
            self._finish_gradients(objective, due)
        if guard and self._is_rejected(guard, objective, measured, batch):
            if scaler:
                scaler.update(scaler.get_scale())
            return []
        if self.before_update:
            self._finish_gradients(objective, due)
        for update in due:
            if update.repeats_passes:
                self._step_with_closure(objective, due, batch)
            else:
                update.apply(scaler)
        if scaler:
            scaler.update()
        return measured

    def _gradients(self, objective: Objective, due: list[Update], batch: Batch) -> list[Measured]:
        """Leave the whole batch's gradients in the parameters, without fp16's loss scale."""
        with objective.alone() if objective.others else nullcontext():
            measured = self.passes(objective, batch)
        if objective.frozen and self.group.size > 1:
            objective.require_still_frozen()
        if objective.scaler:
            for update in due:
                objective.scaler.unscale_(update.optimizer)
        for look in self.on_gradients:
            look(objective)
        return measured

    def _is_rejected(self, guard: Guard, objective: Objective, measured: list[Measured], batch: Batch) -> bool:
        norm = partial(gradient_norm, objective.parameters) if self.before_update else self.grad_norm
        # Under fp16 a gradient that overflows is the scaler's to skip, and is how it finds its scale.
        return guard.rejects(measured, batch.samples, None if objective.scaler else norm, objective.name)

    def _finish_gradients(self, objective: Objective, due: list[Update]) -> None:
        """Let callbacks change them, and clip them."""
        if self.before_update:
            if objective.scaler:  # It will skip an update that has overflowed, so no callback need see infinities.
                made = [update for update in due if math.isfinite(gradient_norm(update.parameters))]
            else:
                made = due
            if made:
                self.before_update(self.number, made)
        if self.clip:
            self.norms += [nn.utils.clip_grad_norm_(update.parameters, self.clip) for update in due]
        elif self.is_logged(self.number):  # Now, because some optimizers write over the gradients.
            self._norms_to_log += [_norm_on_device(update.parameters) for update in due]

    def _step_with_closure(self, objective: Objective, due: list[Update], batch: Batch) -> list[list[Measured]]:
        """For optimizers such as L-BFGS and SAM, which ask for the loss and the gradient at other weights.

        Returns what each call of the closure measured.
        """
        trials = []

        @torch.enable_grad()
        def closure() -> Tensor:
            self.norms, self._norms_to_log = [], []
            trials.append(self._gradients(objective, due, batch))
            self._finish_gradients(objective, due)
            return self._mean_loss(trials[-1])

        due[0].optimizer.step(closure)  # type: ignore[arg-type]
        return trials

    def _mean_loss(self, measured: list[Measured]) -> Tensor:
        """Of the global batch, the same on every rank."""
        sums = torch.zeros(2, device=self.group.device)
        terms = [(values["loss"] * count if count else 0, count) for values, count in measured]
        if self.passes.slices:  # Every rank adds them all, in the slices' order.
            shares = self.group.gather([(float(loss), float(count)) for loss, count in terms])
            terms = [term for share in shares for term in share]
        for loss, count in terms:
            sums[0] += loss
            sums[1] += count
        if not self.passes.slices:
            self.group.sum(sums)
        return sums[0] / sums[1]
