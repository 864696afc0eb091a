"""The watcher of the short run. It follows the first steps, and afterwards tries the model."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from runner.assembly.assemble import Assembly
from runner.assembly.trials.probe import Probe
from runner.audit.check.calls import Call, Layers
from runner.audit.check.copies import overlap
from runner.audit.check.gradients import Gradients
from runner.audit.check.losses import Broadcasts, FirstLoss
from runner.audit.check.operations import Operations
from runner.audit.check.outputs import Draws, batch_mixing, eval_randomness, future_leak, is_ambiguous
from runner.audit.check.verdict import Verdict
from runner.engine.precision import autocast
from runner.errors import brief
from runner.introspection.layer_summary import untouched
from runner.protocols import Batch
from runner.system.seeding import reseed
from runner.tasks.language_model import LanguageModel

_SIZES = (5, 7)  # of a trial batch; the second if another axis has the first one's length


class Inspection:
    def __init__(self, assembly: Assembly) -> None:
        assert assembly.trainer
        self.experiment, self.model = assembly.experiment, assembly.experiment.model
        self.step, self.layers = assembly.trainer.train_step, Layers(self.model)
        self.device = self.step.group.device
        settings = self.experiment.settings
        is_new = self.experiment.blueprint.model.node.get("pretrained") is False
        has_base = settings.adapter.get("_target_") and not is_new
        self.first_loss = FirstLoss(self.model, bool(settings.init_from or has_base))
        self.broadcasts = Broadcasts(self.layers)
        self.gradients = Gradients(self.step)
        self.zeros = [p for p in self.model.parameters() if p.is_floating_point() and not p.any()]
        self.batches: list[Batch] = []
        self.calls: list[Call] = []  # of the first step
        self.step.watchers.append(self._around)

    @contextmanager
    def _around(self, step: int, batch: Batch) -> Iterator[None]:
        self.batches.append(copy.deepcopy(batch))
        if step:
            yield
            return
        with (
            self.step.task_module.register_forward_hook(lambda *call: self.first_loss.note_values(call[2][1])),
            self.layers.calls() as self.calls,
            Operations(self.first_loss.watch, self.broadcasts.watch),
        ):
            yield

    def verdicts(self, has_diverged: bool) -> dict[str, Verdict]:
        """Of all checks but `resume`. It ruins the weights."""
        found = {
            "first_loss": self.first_loss.verdict(),
            "loss_broadcast": self.broadcasts.verdict(self.batches[0].parts[0][1]),
            "overlap": _tried(partial(overlap, self.experiment)),
        }
        if has_diverged:
            return found
        reseed(0, self.device)
        with torch.no_grad():
            for parameter in self.zeros:  # A branch that starts at zero would hide its mistakes.
                parameter.add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
        with warnings.catch_warnings(action="ignore"):
            return found | {
                "batch_mixing": _tried(self._batch_mixing),
                "future_leak": _tried(self._future_leak),
                "eval_randomness": _tried(self._eval_randomness),
                "no_gradient": _tried(partial(self.gradients.verdict, self.batches)),
            }

    def _batch_mixing(self) -> Verdict:
        for size in _SIZES:
            calls, samples = self._validation_calls(size)
            if not is_ambiguous(calls, samples):
                break
        return batch_mixing(calls, samples)

    def _future_leak(self) -> Verdict:
        is_language_model = isinstance(self.experiment.task, LanguageModel)
        if not (is_language_model or self.first_loss.targets):
            return future_leak([], [], False)
        calls = [replace(call, precision=self._precision_for(call)) for call in self.calls]
        return future_leak(calls, self.first_loss.targets, is_language_model)

    def _eval_randomness(self) -> Verdict:
        calls, draws = self._validation_calls(_SIZES[0])[0], Draws(self.layers)
        with self.layers.calls(), Operations(draws.watch):
            for call in calls:
                call()
        is_builtin = any(kind.__module__.startswith("runner.tasks.") for kind in type(self.experiment.task).__mro__)
        return eval_randomness(calls, draws, is_builtin)

    def _validation_calls(self, size: int) -> tuple[list[Call], int]:
        """And their samples. Where there is nothing to validate on, those of the first step stand in."""
        if self.experiment.val is None:
            calls, samples = self.calls, self.batches[0].parts[0][1]
        else:
            probe = Probe(self.experiment, size, self.device)
            with self.layers.calls() as calls, untouched(self.model), autocast(self.device, self.step.passes.precision):
                probe.run()
            samples = probe.sample[1]
        return [replace(call, precision=self._precision_for(call)) for call in calls], samples

    def _precision_for(self, call: Call) -> str:
        """Full precision, whose rounding hides less, unless the model needs autocast."""
        try:
            if self.step.passes.precision != "fp32":
                call()
        except RuntimeError:
            return self.step.passes.precision
        return "fp32"


def _tried(check: Callable[[], Verdict]) -> Verdict:
    try:
        return check()
    except Exception as error:  # Users' code need not work with the inputs that a check makes up.
        return Verdict(None, f"It could not be tried ({brief(error)}).")
