"""The parameters and layers that users' code has frozen or unfrozen, on top of what the freezer does."""

from typing import Any

from torch import Tensor, nn

from runner.optim.freezer import Stage


class TrainableEdits:
    """A flag holds until the freezer changes that parameter. A mode holds until runner next calls `model.train()`."""

    def __init__(self, model: nn.Module, stage: Stage) -> None:
        """The model has the flags of `stage`."""
        self.model, self.stage = model, stage
        self.named = dict(model.named_parameters())
        self.flags: dict[str, tuple[bool, bool]] = {}  # what the freezer said at the time, and what the user has set
        self._known_flags = self._flags()
        self._known_modes: dict[str, bool] = {}
        self._saved_modes: dict[int, dict[str, bool]] = {}  # by the first step of the stage that they were set in

    def follow(self) -> bool:
        """Take note of the flags that have changed. Returns whether there are any."""
        if (now := self._flags()) == self._known_flags:
            return False
        for name, before, flag in zip(self.named, self._known_flags, now, strict=True):
            if flag != before:
                self.flags[name] = name not in self.stage.frozen, flag
        self._known_flags = now
        return True

    def impose(self, stage: Stage) -> set[Tensor]:
        """Set the user's flags, after those of `stage`. Returns the parameters whose flag is the user's."""
        self.stage = stage
        self.flags = {name: pair for name, pair in self.flags.items() if pair[0] == (name not in stage.frozen)}
        for name, (_, flag) in self.flags.items():
            self.named[name].requires_grad_(flag)
        self._known_flags = self._flags()
        return {self.named[name] for name in self.flags}

    def after_train_mode(self) -> None:
        layers = dict(self.model.named_modules())
        self._known_modes = {name: layer.training for name, layer in layers.items()}
        for name, is_training in self._saved_modes.get(self.stage.step, {}).items():
            if name in layers:
                layers[name].training = is_training
        self._saved_modes = {}

    def state(self) -> dict[str, Any]:
        # A whole model in eval mode is put back in train mode before the next step.
        layers = self.model.named_modules() if self.model.training else ()
        modes = {name: m.training for name, m in layers if m.training != self._known_modes.get(name, m.training)}
        found = {"requires_grad": self.flags, "modes": modes and {self.stage.step: modes}}
        return {key: value for key, value in found.items() if value}

    def restore(self, saved: dict[str, Any], keeps_own: bool) -> None:
        """It takes effect with the next `impose`. `keeps_own`: what this process has set so far wins."""
        flags = {name: pair for name, pair in saved.get("requires_grad", {}).items() if name in self.named}
        self.flags = flags | self.flags if keeps_own else flags
        self._saved_modes = saved.get("modes", {})

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.named.values()]
