"""The wrappers, with the name that their first argument was released under."""

from runner.parallel import wrappers
from runner.parallel.group import Group
from runner.tasks.task_module import TaskModule


class Local(wrappers.Local):
    def __init__(self, unit: TaskModule) -> None:
        super().__init__(unit)


class Replicated(wrappers.Replicated):
    def __init__(self, unit: TaskModule, find_unused_parameters: bool) -> None:
        super().__init__(unit, find_unused_parameters)


class Sharded(wrappers.Sharded):
    def __init__(self, unit: TaskModule, group: Group) -> None:
        super().__init__(unit, group)
