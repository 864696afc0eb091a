"""The released ways to a task's evaluator and to a validator."""

from runner.engine.validation import validator
from runner.parallel.group import Group
from runner.protocols import Loader, Task
from runner.tasks.bound_task import BoundEvaluator, bound
from runner.tasks.task_module import TaskModule


def new_evaluator(task: Task) -> BoundEvaluator:
    return bound(task).evaluator()


class Validator(validator.Validator):
    def __init__(
        self, unit: TaskModule, task: Task, loader: Loader, batches: int, group: Group, seed: int, precision: str
    ) -> None:
        super().__init__(unit, task, loader, batches, group, seed, precision)
