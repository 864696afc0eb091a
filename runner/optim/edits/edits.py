"""Following all edits from step to step, and saving them."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from runner.optim.edits.groups import GroupEdits
from runner.optim.edits.trainable import TrainableEdits
from runner.optim.freezer import Stage

log = logging.getLogger(__name__)
T = TypeVar("T")


class Edits:
    def __init__(self, trainable: TrainableEdits, groups: list[GroupEdits], are_saved: bool, starters: str) -> None:
        """`are_saved` is checkpoint.attributes. `starters` is a digest of the callbacks with `at_start`, if any."""
        self.trainable, self.groups, self.are_saved, self.starters = trainable, groups, are_saved, starters
        self._saved: dict[str, Any] | None = None
        self._has_started = self._needs_rewiring = False
        self._said: set[str] = set()

    def watching(self, key: str, method: str, call: Callable[[T], None]) -> Callable[[T], None]:
        """A callback's method, which now warns if it sets a value that no update will use."""

        def watched(run: T) -> None:
            before = [each.overwritten() for each in self.groups]
            call(run)
            for each, values in zip(self.groups, before, strict=True):
                changed = (old[0] for old, new in zip(values, each.overwritten(), strict=False) if old != new)
                if method != "before_update" and (option := next(changed, None)):
                    setter = "lr_policy" if option == "lr" else "a schedule"
                    self._say(
                        logging.WARNING,
                        f"{key}: {method} sets {each.key}'s {option}, but {setter} sets it again before each step, so "
                        f"that has no effect. Change {setter} instead, or set it in before_update at each step.",
                    )
                self._needs_rewiring |= each.follow()

        return watched

    def after_at_start(self) -> None:
        """A resume calls `at_start` again. What it then edits gives way to the checkpoint, unless its config is new."""
        self._follow()
        if (saved := self._saved) and self.are_saved:
            keeps_own = saved.get("starters", "") != self.starters
            self.trainable.restore(saved, keeps_own)
        else:
            saved, keeps_own = {}, True
        for each in self.groups:
            each.restore(saved.get(each.key, {}), keeps_own)
        self._saved, self._has_started = None, True

    def take_changes(self) -> bool:
        """Whether other parameters train than when this was last called."""
        self._follow()
        needed, self._needs_rewiring = self._needs_rewiring, False
        return needed

    def impose(self, stage: Stage, is_new: bool) -> set[Tensor]:
        """Set the user's flags, after those of `stage`. Returns the parameters whose flag is the user's."""
        if is_new and not self.are_saved:  # Runs from before checkpoint.attributes keep their bits.
            self.trainable.flags.clear()
        return self.trainable.impose(stage)

    def state_dict(self) -> dict[str, Any]:
        if not self._has_started:
            return {}
        self._follow()
        state = self.trainable.state() | {each.key: found for each in self.groups if (found := each.state())}
        for key, option in ((each.key, option) for each in self.groups for option in each.unsaved()):
            self._say(
                logging.WARNING,
                f"Your code has set the {option} of {key} to a value that is not a number, which a resume will not "
                "restore. Convert it with float().",
            )
        for edit in self._described(state):
            if self.are_saved:
                self._say(logging.INFO, f"checkpoint.attributes: also saving {edit}, which your code has changed.")
            else:
                advice = "Set checkpoint.attributes=true."
                self._say(logging.WARNING, f"Your code has changed {edit}, which a resume will not restore. {advice}")
        return state | ({"starters": self.starters} if self.starters else {}) if self.are_saved else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def _follow(self) -> None:
        self._needs_rewiring |= self.trainable.follow()
        for each in self.groups:
            self._needs_rewiring |= each.follow()

    def _described(self, state: dict[str, Any]) -> list[str]:
        words = {"requires_grad": "the requires_grad of some parameters", "modes": "the train mode of some layers"}
        found = [text for key, text in words.items() if key in state]
        for key, own in ((each.key, state.get(each.key, {})) for each in self.groups):
            found += [f"the {option} of {key}" for edits in own.get("options", {}).values() for option in edits]
            found += [f"the list of groups of {key}"] if "added" in own else []
        return found

    def _say(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, message)
