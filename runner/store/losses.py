"""losses.bin: each step's own loss, as a little-endian float64 at byte 8 * step."""

import logging
import math
import os
import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from runner.system.files import write_error

log = logging.getLogger(__name__)
_LOSS = struct.Struct("<d")
_NONE = b"\xff" * _LOSS.size  # a NaN that no arithmetic gives, for a step without a recorded loss


def read_losses(path: Path, first: int = 0) -> dict[int, float]:
    """By step, from `first` on."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(first * _LOSS.size)
        entries = enumerate(iter(lambda: file.read(_LOSS.size), b""), first)
        return {step: _LOSS.unpack(raw)[0] for step, raw in entries if len(raw) == _LOSS.size and raw != _NONE}
    return {}


def keep_losses_before(path: Path, step: int) -> None:
    with suppress(FileNotFoundError):
        os.truncate(path, min(path.stat().st_size // _LOSS.size, step) * _LOSS.size)


def is_same_loss(one: float, other: float) -> bool:
    return one == other or (math.isnan(one) and math.isnan(other))


def first_difference(found: Mapping[int, float], recorded: Mapping[int, float]) -> int | None:
    return next((step for step, loss in found.items() if not is_same_loss(loss, recorded.get(step, loss))), None)


class LossFile:
    def __init__(self, path: Path, earlier: Mapping[int, float], why_different: str) -> None:
        """`earlier` are the losses of steps that a killed process took after its last checkpoint."""
        self.file, self.why_different = path.open("ab", buffering=0), why_different
        self.steps = path.stat().st_size // _LOSS.size
        self.earlier = {step: loss for step, loss in earlier.items() if loss != 0}  # A power cut leaves zeros.

    def add(self, losses: Mapping[int, float]) -> None:
        """The steps come in order."""
        content = bytearray()
        for step, loss in losses.items():
            content += _NONE * (step - self.steps) + _LOSS.pack(loss)
            self.steps = step + 1
        try:
            self.file.write(content)
        except OSError as error:
            raise write_error(Path(self.file.name), error) from error
        if self.earlier and (step := first_difference(losses, self.earlier)) is not None:
            log.warning(
                f"Step {step} now has the loss {losses[step]!r}, and had {self.earlier[step]!r} before the run was "
                f"cut off, so this resume does not repeat it exactly. {self.why_different}"
            )
            self.earlier = {}
