"""A user's `state_dict` may hold NumPy arrays, deques and generators, which `weights_only=True` cannot read."""

from typing import Any

import torch

from runner.checkpoint.attributes.decoding import Decoder, Misfit
from runner.checkpoint.attributes.encoding import Encoder
from runner.errors import ConfigError, RunError
from runner.protocols import Stateful
from runner.tensors.copies import snapshot

_ENCODED = "_encoded_"
_WHOLE = "_whole_"  # the one entry of a state that is no dict


class Portable:
    """Stands for a user's part, and encodes those entries of its state as changed attributes are."""

    def __init__(self, part: Stateful, key: str, device: torch.device) -> None:
        self.part, self.key, self.device = part, key, device

    def state_dict(self) -> dict[str, Any]:
        found = self.part.state_dict()
        state = found if isinstance(found, dict) else {_WHOLE: found}
        encoded = {name: self._encoded(name, value) for name, value in state.items() if not _is_plain(value)}
        return state | encoded if encoded else state

    def _encoded(self, name: str, value: object) -> dict[str, object]:
        encoder = Encoder({}, most_values=None)
        encoded = encoder(name, value)
        if encoder.problem:
            raise RunError(
                f"{self.key}.{name} cannot go into a checkpoint without unsafe pickling: {encoder.problem}. "
                "Have state_dict() return tensors, arrays, numbers, text, lists and dicts."
            )
        return {_ENCODED: encoded, "on_cpu": self.device.type == "cpu"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict):  # Up to format 4, it was stored as it was.
            state = {_WHOLE: state}
        decoded = {}
        for name, value in state.items():
            if isinstance(value, dict) and _ENCODED in value:
                try:
                    decoded[name] = Decoder({}, self.device, value["on_cpu"])(name, value[_ENCODED], None)
                except Misfit as error:
                    raise ConfigError(f"{self.key}.{name} cannot be restored: {error}. Has the code changed?") from None
        state = state | decoded if decoded else state
        self.part.load_state_dict(state.get(_WHOLE, state))


def _is_plain(value: object) -> bool:
    try:
        snapshot(value, "", lambda tensor: tensor)
    except RunError:
        return False
    return True
