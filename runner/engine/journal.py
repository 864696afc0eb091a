"""The values that users' code gives to `run.log`, kept until the next log line."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.engine.checklist import Checklist
from runner.errors import RunError
from runner.optim.values import Values
from runner.parallel.gathering import in_filler
from runner.parallel.group import Group
from runner.stats.reporter import Reporter, Tracker
from runner.tasks.means import RESERVED


class _Entry(NamedTuple):
    step: int
    stage: int  # how much of the step's checklist was done
    name: str
    value: torch.Tensor | float


class Journal:
    def __init__(
        self,
        group: Group,
        reporter: Reporter,
        checklist: Checklist,
        values: Values,
        is_taken: Callable[[str], bool],
        names: set[str],
    ) -> None:
        """`values` knows the step. `is_taken` tells whether the task or the evaluator reports a value of a name.

        `names` gets the name of each number that is written.
        """
        self.group, self.reporter, self.checklist, self.values = group, reporter, checklist, values
        self.is_taken, self.names, self.prefix = is_taken, names, ""
        self.numbers: list[_Entry] = []
        self.media = _Deferred(reporter.tracker.component)

    def add(self, name: str, value: object) -> None:
        if not isinstance(name, str) or not name:
            raise RunError(f"run.log takes a name and then a value, and got {name!r} for the name.")
        if in_filler():
            return
        name = self.prefix + name.removeprefix(self.prefix)
        self._check(name)
        step, stage = self.values.step, len(self.checklist.done) if self.checklist.is_open else -1
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            self.numbers.append(_Entry(step, stage, name, value.detach().clone()))
        elif isinstance(value, Real) or (isinstance(value, np.bool_ | np.ndarray) and value.size == 1):
            self.numbers.append(_Entry(step, stage, name, float(np.asarray(value).item())))
        elif self.group.leader:
            from runner.stats.media import send

            send(self.media, step, name, value)

    @contextmanager
    def under(self, prefix: str) -> Iterator[None]:
        self.prefix = prefix
        try:
            yield
        finally:
            self.prefix = ""

    def remember(self) -> Callable[[], None]:
        """Returns a function that forgets what is logged from now on."""
        numbers, calls = len(self.numbers), len(self.media.calls)

        def restore() -> None:
            del self.numbers[numbers:], self.media.calls[calls:]

        return restore

    def drop_from(self, stage: int) -> None:
        """Forget what a callback that failed at this `stage` of the step has logged, since a resume calls it again."""
        self.numbers = [entry for entry in self.numbers if (entry.step, entry.stage) < (self.values.step, stage)]

    def flush(self) -> None:
        """Write a row for each step, with the mean of a name's values over calls and ranks. All ranks call this."""
        numbers, self.numbers = self.numbers, []
        calls, self.media.calls = self.media.calls, []
        rows: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for share in self.group.gather([(step, name, float(value)) for step, _, name, value in numbers]):
            for step, name, value in share:
                self._check(name)  # Again, because the first step and validation give their names late.
                rows[step][name].append(value)
                self.names.add(name)
        # In the order of the steps, because some loggers only go forward.
        for step in sorted({*rows, *(step for _, step, _ in calls)}):
            if step in rows:
                self.reporter.values(step, {name: statistics.mean(values) for name, values in rows[step].items()})
            for method, own_step, arguments in calls:
                if own_step == step:
                    self.reporter.tracker.call(method, step, *arguments)

    def _check(self, name: str) -> None:
        if name in RESERVED or name in ("loss", "loss_max") or self.is_taken(name):
            raise RunError(f'run.log: the log already has a value named "{name}". Choose another name.')


class _Deferred(Tracker):
    """Stands in for the logger. A picture is converted at once, since its owner may change it, and sent later."""

    def __init__(self, component: object) -> None:
        super().__init__(component)
        self.calls: list[tuple[str, int, tuple[Any, ...]]] = []

    def call(self, method: str, *arguments: Any) -> None:
        self.calls.append((method, arguments[0], arguments[1:]))
