"""A user's task with its members read, and with the run passed to whatever asks for it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar, cast

import torch
from torch import Tensor, nn

from runner.errors import ConfigError
from runner.introspection.members import asks_for_run, methods, read, require_methods
from runner.protocols import Evaluator, EvaluatorMembers, Output, Stateful, Task, TaskMembers
from runner.tasks.means import Means

if TYPE_CHECKING:
    from runner.engine.run import Run
    from runner.tasks.metrics import Metrics

T = TypeVar("T")


class BoundTask:
    def __init__(self, task: Task, run: "Run | None" = None, adds_means: bool = False) -> None:
        self.source = task
        self.members = read(TaskMembers, task)
        self.wants_run = asks_for_run(task)
        self.released = False
        self.adds_means = adds_means  # whether validation adds the task's mean losses to its evaluator's metrics
        self.metrics: Metrics | None = None  # the config's, which each validation copies
        self.run = run  # The top-level task is made before the model, and so gets its run later.
        self.call: Callable[[nn.Module, Any], Output] = self.with_run(task) if self.wants_run else task.__call__

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        return self.call(model, batch)

    def tell(self, hook: Callable[..., None] | None, *arguments: object) -> None:
        """Call `check_data` or `prepare`, in which a task may set its other members."""
        if hook:
            self.with_run(hook)(*arguments)
            self.members = read(TaskMembers, self.source)

    def to(self, device: torch.device) -> None:
        if isinstance(self.source, nn.Module):
            self.source.to(device)
        if self.run:
            self.run.frozen.to(device)

    def release(self, model: nn.Module) -> None:
        """Undo `prepare`, once, so that the model stands alone and can be prepared again."""
        if self.members.release and not self.released:
            self.released = True
            self.members.release(model)

    def evaluator(self, alone: bool = False) -> "BoundEvaluator":
        make = self.members.evaluator
        evaluator = BoundEvaluator(self.with_run(make)() if make else Means(self.call), self)
        evaluator = WithMeans(evaluator, self) if self.adds_means and not alone else evaluator
        return WithMetrics(evaluator, self, self.metrics.fresh(), alone) if self.metrics else evaluator

    def mode_of(self, name: str) -> str | None:
        """Whether a lower or a higher value is better, if a name such as "val/f1" is from the config's `metrics`."""
        return self.metrics.mode(name) if self.metrics else None

    def remember_state(self) -> Callable[[], None]:
        """Returns a function that puts a task with a `state_dict` back as it is now. Call that once."""
        stateful = methods(Stateful, self.source)
        state = copy.deepcopy(stateful["state_dict"]()) if len(stateful) == 2 else None
        return partial(stateful["load_state_dict"], state) if state else lambda: None

    @contextmanager
    def state_kept(self) -> Iterator[None]:
        """Restore the task's `state_dict` afterwards, so that a trial call leaves no trace."""
        restore = self.remember_state()
        try:
            yield
        finally:
            restore()

    def with_run(self, function: Callable[..., T]) -> Callable[..., T]:
        return partial(self._pass_run, function) if asks_for_run(function) else function

    def _pass_run(self, function: Callable[..., T], *arguments: object) -> T:
        return function(*arguments, run=self.run)


class BoundEvaluator:
    arrays: Mapping[str, Tensor] = {}  # the results of `compute` that are more than one number

    def __init__(self, evaluator: Evaluator, task: BoundTask) -> None:
        require_methods("task.evaluator", Evaluator, evaluator)
        self.source = evaluator
        self.update = task.with_run(evaluator.update)
        self.state = task.with_run(evaluator.state)
        self.compute = task.with_run(evaluator.compute)

    @property
    def members(self) -> EvaluatorMembers:
        return read(EvaluatorMembers, self.source)


class WithMeans(BoundEvaluator):
    """An evaluator's metrics, and beside them the means of the task's losses. That takes a second forward pass."""

    def __init__(self, own: BoundEvaluator, task: BoundTask) -> None:
        self.source, means = own.source, Means(task.call)

        def update(model: nn.Module, batch: Any, samples: int) -> Output:
            spare = copy.deepcopy(batch)  # Either may change its batch in place.
            given = own.update(model, batch, samples)
            with task.state_kept():
                output = means.update(model, spare, samples)
            return given if _has_predictions(given) else output

        def compute(states: list[Any]) -> Mapping[str, float]:
            metrics = {k.removeprefix("val/"): v for k, v in own.compute([state for state, _ in states]).items()}
            return {**means.compute([state for _, state in states]), **metrics}

        self.update, self.compute = update, compute
        self.state = lambda: (own.state(), means.state())


class WithMetrics(BoundEvaluator):
    """An evaluator's metrics and the config's. Those get the `Output` that its `update` returns, or else the task's."""

    def __init__(self, own: BoundEvaluator, task: BoundTask, metrics: "Metrics", is_trial: bool = False) -> None:
        self.source = own.source
        may_lack = not isinstance(own, WithMeans) and not type(own.source).__module__.startswith("runner.tasks.")

        def update(model: nn.Module, batch: Any, samples: int) -> Output:
            if metrics.answers and samples:
                metrics.update_texts(*metrics.answers(model, batch, is_trial))
            spare = copy.deepcopy(batch) if may_lack else None
            output: Any = own.update(model, batch, samples)
            if not metrics.needs_predictions:
                return output
            if may_lack and not _has_predictions(output):
                with task.state_kept():
                    output = task.call(model, spare)
            if not _has_predictions(output):
                raise ConfigError(
                    "metrics: the task gives no predictions and targets to score. Return "
                    "runner.Output(losses, predictions=..., targets=...) from it, or with task=model_loss from the "
                    "model. Or remove the metrics."
                )
            pair, convert = (output.predictions, output.targets), task.members.for_metrics
            predictions, targets = convert(*pair) if convert else pair
            metrics.update(predictions, targets, pair)
            return output

        def compute(states: list[Any]) -> Mapping[str, float]:
            numbers = {k.removeprefix("val/"): v for k, v in own.compute([state for state, _ in states]).items()}
            for name in filter(metrics.gives, [*numbers, *(["loss"] if task.members.evaluator else [])]):
                raise ConfigError(f'metrics.{name}: the task reports "{name}" itself. Give the metric another name.')
            results = metrics.compute([state for _, state in states])
            self.arrays = {name: value for name, value in results.items() if value.ndim}
            return numbers | {name: float(value) for name, value in results.items() if not value.ndim}

        self.update, self.compute = update, compute
        self.state = lambda: (own.state(), metrics.state())


def _has_predictions(output: object) -> TypeGuard[Output]:
    return isinstance(output, Output) and output.predictions is not None and output.targets is not None


def bound(task: object) -> BoundTask:
    return task if isinstance(task, BoundTask) else BoundTask(cast(Task, task))
