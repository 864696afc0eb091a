"""How far a step has got with what follows its update: callbacks, the log line and validation."""

from typing import Any


class FollowUp:
    """A run that fails there is saved with this, so that a resume does the rest and repeats nothing."""

    def __init__(self) -> None:
        self.owed = False
        self.done: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        return {"owed": self.owed, "done": sorted(self.done) if self.owed else []}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.owed = state["owed"]
        self.done.clear()
        self.done.update(state["done"])

    def lacks(self, part: str) -> bool:
        return self.owed and part not in self.done
