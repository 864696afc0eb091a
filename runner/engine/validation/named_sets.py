"""Validation on several named sets, whose metrics are `val/<set>/<metric>`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from torch import Tensor

from runner.engine.validation.validator import Validator
from runner.loader.shared_workers import end_own_workers, share_workers
from runner.protocols import Loader
from runner.stats.named_arrays import Axes


class NamedSets:
    """Stands where one `Validator` would. Every rank scores the sets in the same order."""

    split = "val"

    def __init__(self, validators: Sequence[Validator]) -> None:
        self.validators = validators
        self.samples = sum(validator.samples for validator in validators)
        self.loader = _Loaders([validator.loader for validator in validators])

    @property
    def pictures(self) -> list[Tensor]:
        return self.validators[0].pictures

    @property
    def arrays(self) -> dict[str, Tensor]:
        return {name: array for validator in self.validators for name, array in validator.arrays.items()}

    @property
    def array_classes(self) -> dict[str, Axes]:
        return {name: axes for validator in self.validators for name, axes in validator.array_classes.items()}

    def __call__(self, after_batch: Callable[[], None] = lambda: None) -> dict[str, float]:
        metrics: dict[str, float] = {}
        share_workers([validator.loader for validator in self.validators])
        for validator in self.validators:
            run = validator.task.run
            # Or what a task logs would be averaged over the sets.
            with run.journal.under(f"{validator.split}/") if run and run.journal else nullcontext():
                metrics |= validator(after_batch)
            if len(self.validators) > 1:
                end_own_workers(validator.loader)
        return metrics


class _Loaders:
    def __init__(self, loaders: Sequence[Loader]) -> None:
        self.loaders = loaders

    def close(self) -> None:
        for loader in self.loaders:
            loader.close()


def set_and_metric(metric: str, sets: Sequence[str]) -> tuple[str | None, str]:
    """The set that `metric` is measured on, and its name as the task has it. One that names no set means the first."""
    for name in sets:
        if metric.startswith(f"val/{name}/"):
            return name, "val/" + metric.removeprefix(f"val/{name}/")
    return (sets[0] if sets else None), metric


def on_set(name: str | None, metric: str) -> str:
    return metric if name is None else f"val/{name}/{metric.removeprefix('val/')}"
