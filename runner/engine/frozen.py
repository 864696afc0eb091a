"""`run.frozen`: models beside the trained one, such as a teacher or a reference."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from runner.errors import ConfigError, suggestion
from runner.system.devices import CPU


class _Unknown(ConfigError, KeyError):
    __str__ = Exception.__str__  # A KeyError's would put the message in quotes.


class FrozenModels(Mapping[str, nn.Module]):
    """Each is made when it is first read, so that a student can be loaded and exported without its teacher."""

    def __init__(self, makers: Mapping[str, Callable[[], nn.Module]] | None = None) -> None:
        self._makers, self._device = makers or {}, CPU
        self._made: dict[str, nn.Module] = {}

    def to(self, device: torch.device) -> None:
        self._device = device
        for model in self._made.values():
            model.to(device)

    def __getitem__(self, name: str) -> nn.Module:
        if name not in self._makers:
            raise _Unknown(
                f'run.frozen has no "{name}". Name a model with frozen.{name}._target_=..., or from Python with '
                f'frozen={{"{name}": model}}. {suggestion(str(name), self._makers) if self._makers else ""}'.strip()
            )
        if name not in self._made:
            with torch.autocast(self._device.type, enabled=False):  # The first to read it may be a task.
                self._made[name] = self._makers[name]().requires_grad_(False).to(self._device)
            self._made[name].eval()
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)
