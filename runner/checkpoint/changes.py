"""`checkpoint.changes_only`: files that leave out unchanged tensors, and hold a checksum of each instead."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from runner.checkpoint.checksum import crc32
from runner.errors import ConfigError
from runner.optim.adapted import Adapted
from runner.tensors.sharded import whole

SEED = "base_seed"  # in run.json's facts: the model's seed, kept even if a branch or `eval` has another


@dataclass(frozen=True)
class Base:
    """What a file's weights go on top of: the model as it is built, then `init_from`, then the adapter's layers."""

    adapter: Adapted | None = None
    init_from: str | None = None
    init_rename: dict[str, Any] | None = None
    fingerprint: dict[str, str] = field(default_factory=dict)  # of each tensor that the file leaves out

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "Base":
        return cls(**{**stored, "adapter": stored["adapter"] and Adapted(**stored["adapter"])})

    def require(self, model: nn.Module, advice: str) -> None:
        found = fingerprints(model, self.fingerprint)
        if other := [name for name, own in self.fingerprint.items() if found.get(name) != own]:
            raise ConfigError(
                "The run saved only the weights that it changed, and the base model is not the one that it began "
                f"with: {len(other)} of {len(self.fingerprint)} tensors differ, such as {other[0]} "
                f"({found.get(other[0], 'absent')}, and was {self.fingerprint[other[0]]}).\n"
                f"{advice}"
            )


class Changes(dict[str, Tensor]):
    """Weights as read from such a file."""

    def __init__(self, weights: Mapping[str, Tensor], base: Base) -> None:
        super().__init__(weights)
        self.base = base


class ChangeWatch:
    """Finds the changed tensors by their values, because callbacks and layers can change frozen ones too."""

    def __init__(self, model: nn.Module, base: Base) -> None:
        self.model, self.base = model, base

    def look(self) -> None:
        """Under FSDP every rank must call this. A tensor that has changed once is always saved, as is its average."""
        before = self.base.fingerprint
        now = fingerprints(self.model, before)
        self.base = replace(self.base, fingerprint={name: own for name, own in before.items() if now.get(name) == own})

    def changed(self, state: dict[str, Any]) -> dict[str, Any]:
        kept = copy.copy(state)  # This keeps the versions of the layers, which a state dict has in an attribute.
        for name in self.base.fingerprint:
            kept.pop(name, None)
        return kept


def fingerprints(model: nn.Module, names: Collection[str]) -> dict[str, str]:
    return {
        name: _fingerprint(value)
        for name, value in model.state_dict(keep_vars=True).items()
        if name in names and isinstance(value, Tensor) and type(value) is not nn.UninitializedParameter
        if value.layout == torch.strided and not value.is_quantized
    }


def _fingerprint(tensor: Tensor) -> str:
    """A CRC is enough to find accidents, and is fast enough to take at every save."""
    values = whole(tensor.detach()).contiguous()
    content = values.as_strided((values.numel(),), (1,)).view(torch.uint8)
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} {crc32(content):08x}"
