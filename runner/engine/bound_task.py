"""A user's task with its members read, and with the run passed to whatever asks for it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch import nn

from runner.border import asks_for_run, methods, read, require_methods
from runner.protocols import Evaluator, EvaluatorMembers, Output, Stateful, Task, TaskMembers
from runner.tasks.means import Means

if TYPE_CHECKING:
    from runner.engine.run import Run

T = TypeVar("T")


class BoundTask:
    def __init__(self, task: Task) -> None:
        self.source = task
        self.members = read(TaskMembers, task)
        self.wants_run = asks_for_run(task)
        self.released = False
        self.adds_means = False  # of the task's own losses, to what its evaluator gives
        self.run: Run | None = None  # set once there is a model
        self.call: Callable[[nn.Module, Any], Output] = self.with_run(task) if self.wants_run else task.__call__

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        return self.call(model, batch)

    def tell(self, hook: Callable[..., None] | None, *arguments: object) -> None:
        """Call `check_data` or `prepare`, in which a task may set its other members."""
        if hook:
            self.with_run(hook)(*arguments)
            self.members = read(TaskMembers, self.source)

    def release(self, model: nn.Module) -> None:
        """Undo `prepare`, once, so that the model stands alone and can be prepared again."""
        if self.members.release and not self.released:
            self.released = True
            self.members.release(model)

    def evaluator(self, alone: bool = False) -> "BoundEvaluator":
        make = self.members.evaluator
        evaluator = BoundEvaluator(self.with_run(make)() if make else Means(self.call), self)
        return WithMeans(evaluator, self) if self.adds_means and not alone else evaluator

    @contextmanager
    def memory_kept(self) -> Iterator[None]:
        """For calls that are no part of the run, which a task with a `state_dict` must forget."""
        memory = methods(Stateful, self.source)
        state = copy.deepcopy(memory["state_dict"]()) if len(memory) == 2 else None
        try:
            yield
        finally:
            if state:
                memory["load_state_dict"](state)

    def with_run(self, function: Callable[..., T]) -> Callable[..., T]:
        return partial(self._pass_run, function) if asks_for_run(function) else function

    def _pass_run(self, function: Callable[..., T], *arguments: object) -> T:
        return function(*arguments, run=self.run)


class BoundEvaluator:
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
    """An evaluator's metrics, over the means of the task's losses. That takes a second forward pass."""

    def __init__(self, own: BoundEvaluator, task: BoundTask) -> None:
        self.source, means = own.source, Means(task.call)

        def update(model: nn.Module, batch: Any, samples: int) -> None:
            spare = copy.deepcopy(batch)  # Either may change its batch in place.
            own.update(model, batch, samples)
            with task.memory_kept():
                means.update(model, spare, samples)

        def compute(states: list[Any]) -> Mapping[str, float]:
            metrics = {k.removeprefix("val/"): v for k, v in own.compute([state for state, _ in states]).items()}
            return {**means.compute([state for _, state in states]), **metrics}

        self.update, self.compute = update, compute
        self.state = lambda: (own.state(), means.state())


def bound(task: object) -> BoundTask:
    return task if isinstance(task, BoundTask) else BoundTask(cast(Task, task))
