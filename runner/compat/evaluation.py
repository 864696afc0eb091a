"""The released way to a task's evaluator."""

from runner.engine.bound_task import BoundEvaluator, bound
from runner.protocols import Task


def new_evaluator(task: Task) -> BoundEvaluator:
    return bound(task).evaluator()
