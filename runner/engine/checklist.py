"""How far a step has got with the work that follows its update: callbacks, the log line and validation."""

from typing import Any

from runner.parallel.group import Group
from runner.system.seeding import RandomState, random_state, set_random_state, storable


class Checklist:
    """A run that fails in that work is saved with this list, so that a resume does the rest and repeats nothing."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.is_open = False  # The update is done, and the work after it is not.
        self.done: set[str] = set()
        self.grad_norm: float | None = None  # of the step that failed, for a log line that is still due
        self._states_before: dict[int, RandomState] = {}  # each callback, by how much was done before it
        self._states_at_failure: list[RandomState] = []  # of each rank

    def open(self) -> None:
        self.is_open = True
        self.done.clear()

    def lacks(self, work: str) -> bool:
        return self.is_open and work not in self.done

    def before_callback(self) -> None:
        self._states_before[len(self.done)] = random_state(self.group.device)

    def after_failure(self) -> int:
        """Note the random state in which the failed call began, and return how much the leader had done."""
        reached = self.group.gather(len(self.done))[0]
        state = self._states_before.get(reached) or random_state(self.group.device)
        self._states_at_failure = self.group.gather(storable(state))
        return reached

    def restore_random_state(self) -> None:
        if states := self._states_at_failure:
            set_random_state(states[self.group.rank % len(states)], self.group.device)
        self._states_at_failure = []

    def state_dict(self) -> dict[str, Any]:
        done = sorted(self.done) if self.is_open else []
        norm = {"grad_norm": self.grad_norm} if self.is_open else {}
        return {"owed": self.is_open, "done": done, "random": self._states_at_failure, **norm}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_open, self.done, self._states_at_failure = state["owed"], set(state["done"]), state.get("random", [])
        self.grad_norm = state.get("grad_norm")
