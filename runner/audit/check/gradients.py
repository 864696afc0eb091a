"""`no_gradient`."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from runner.audit.check.verdict import Verdict
from runner.engine.objective import Objective
from runner.engine.step import Step
from runner.errors import listed
from runner.protocols import Batch

_RETRIES = 8


class Gradients:
    def __init__(self, step: Step) -> None:
        self.step, self.model = step, step.task_module.model
        self.trained: set[Tensor] = set()
        self.reached: set[Tensor] = set()  # by the backward pass
        self.moved: set[Tensor] = set()  # with a gradient other than zero
        step.on_gradients.append(self._note)

    def _note(self, objective: Objective) -> None:
        for parameter in objective.parameters:
            if parameter.requires_grad and parameter.numel() and parameter not in self.moved:
                self.trained.add(parameter)
                if (gradient := parameter.grad) is not None:
                    self.reached.add(parameter)
                    if (gradient.coalesce().values() if gradient.is_sparse else gradient).ne(0).any():
                        self.moved.add(parameter)

    def verdict(self, batches: Sequence[Batch]) -> Verdict:
        """It ruins the weights."""
        if hidden := list(self._unregistered()):
            return Verdict(
                False,
                f"No optimizer has the parameters of {listed(hidden, 6)}, because a plain list or dict hides them "
                "from the model. Use nn.ModuleList, nn.ModuleDict or nn.ParameterList.",
            )
        for retry in range(_RETRIES):
            if self._idle():
                self._retry(batches[retry % len(batches)])
        idle, problems = self._idle(), []
        if names := [name for name, parameter in idle.items() if parameter not in self.reached]:
            problems.append(
                f"No gradient reaches {listed(names, 6)}. Look for a layer that is never called, or for a detach(), "
                "no_grad() or argmax after it."
            )
        if names := [name for name, parameter in idle.items() if parameter in self.reached]:
            problems.append(
                f"The gradient of {listed(names, 6)} is always zero. Look for a factor of 0, a round() or sign(), or "
                "an activation that is never active."
            )
        if problems:
            return Verdict(False, " ".join([*problems, "Freeze a parameter that is not meant to learn."]))
        frozen = sum(parameter not in self.trained for parameter in self.model.parameters())
        unused = len(self.trained - self.moved)
        notes = f" {unused:,} belong to experts that no sample chose." * bool(unused)
        notes += f" {frozen:,} are frozen." * bool(frozen)
        return Verdict(True, f"{len(self.moved):,} parameters get a gradient.{notes}")

    def _idle(self) -> dict[str, Tensor]:
        named = dict(self.model.named_parameters())
        routed = {_of_any_expert(name) for name, parameter in named.items() if parameter in self.moved} - {None}
        idle = self.trained - self.moved
        return {name: p for name, p in named.items() if p in idle and _of_any_expert(name) not in routed}

    def _retry(self, batch: Batch) -> None:
        """With other weights, a router chooses other experts, and a weight of zero no longer blocks the gradient."""
        with torch.no_grad():
            for parameter in self.model.parameters():
                if parameter in self.trained:
                    parameter.add_(torch.randn_like(parameter) * (parameter.abs().mean() / 2).clamp(min=0.01))
        for objective in self.step.objectives:
            if objective.active:
                with objective.alone():
                    self.step.passes(objective, batch)
                self._note(objective)

    def _unregistered(self) -> Iterator[str]:
        known = set(self.model.parameters())
        for path, layer in self.model.named_modules():
            for name, held in vars(layer).items():
                if isinstance(held, list | tuple | Mapping):
                    entries = held.values() if isinstance(held, Mapping) else held
                    layers = (entry.parameters() if isinstance(entry, nn.Module) else [entry] for entry in entries)
                    own = (p for each in layers for p in each if isinstance(p, nn.Parameter) and p not in known)
                    if any(parameter.grad is not None for parameter in own):
                        yield f"{path}.{name}".lstrip(".")


def _of_any_expert(name: str) -> str | None:
    """The name without its expert's number, if it has one."""
    before, word, after = name.rpartition("expert")
    return before + word + "".join(letter for letter in after if not letter.isdigit()) if word else None
