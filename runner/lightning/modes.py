"""Keeping the modes that a module has given its layers with `eval()` and `train()`, as Lightning's Trainer does."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from runner.errors import listed

log = logging.getLogger(__name__)


class Modes:
    """The loop puts the whole model in train mode when it starts, and after each validation."""

    def __init__(self, module: nn.Module) -> None:
        self.layers = dict(module.named_modules())
        # A module that is in eval mode as a whole has been loaded or scored, and says nothing of its layers.
        self.held = {name: False for name, layer in self.layers.items() if module.training and not layer.training}
        if outermost := [name for name in self.held if name.rpartition(".")[0] not in self.held]:
            log.info(
                f"These layers are in eval mode, and stay so in training, as in Lightning: {listed(outermost)}. "
                "Call train() on those that should not."
            )

    def apply(self) -> None:
        for name, training in self.held.items():
            self.layers[name].training = training

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the module's own code, so that the freezer's changes are not taken for the module's."""
        before = self._now()
        yield
        if (now := self._now()) != before:
            self.held |= {name: new for name, old, new in zip(self.layers, before, now, strict=True) if old != new}

    def _now(self) -> list[bool]:
        return [layer.training for layer in self.layers.values()]
