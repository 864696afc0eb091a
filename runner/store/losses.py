"""losses.bin: each step's own loss, as a little-endian float64 at byte 8 * step."""

import logging
import math
import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from runner.system.files import write_error

if TYPE_CHECKING:
    import numpy as np

log = logging.getLogger(__name__)
_LOSS = struct.Struct("<d")
_NONE = b"\xff" * _LOSS.size  # a NaN that no arithmetic gives, for a step without a recorded loss
_LOST = bytes(_LOSS.size)  # A power cut leaves zeros, so a loss of 0 is stored as -0.0.


def read_losses(path: Path, first: int = 0) -> dict[int, float]:
    """By step, from `first` on."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(first * _LOSS.size)
        return _unpacked(file.read(), first)
    return {}


def _unpacked(content: bytes | bytearray, first: int = 0) -> dict[int, float]:
    entries = (content[at : at + _LOSS.size] for at in range(0, len(content) - _LOSS.size + 1, _LOSS.size))
    return {step: _LOSS.unpack(raw)[0] or 0.0 for step, raw in enumerate(entries, first) if raw not in (_NONE, _LOST)}


def losses_as_array(path: Path) -> "np.ndarray":
    """With NaN for a step that has none."""
    import numpy as np

    content = path.read_bytes() if path.exists() else b""
    losses = np.frombuffer(content, "<f8", count=len(content) // _LOSS.size)
    return np.where(losses.view("<u8") == 0, np.nan, losses)


def keep_losses_before(path: Path, step: int) -> None:
    """Afterwards the file has an entry for each earlier step."""
    with path.open("ab") as file:
        kept = min(file.tell() // _LOSS.size, step)
        file.truncate(kept * _LOSS.size)
        file.write(_NONE * (step - kept))


def without_damage(content: bytes, peaks: Mapping[range, float]) -> tuple[bytes, list[range]]:
    """The file without the stretches of steps whose largest loss is not the logged one, and those stretches."""
    mended, damaged = bytearray(content[: len(content) - len(content) % _LOSS.size]), []
    for steps, logged in peaks.items():
        place = slice(steps.start * _LOSS.size, steps.stop * _LOSS.size)
        peak = max(filter(math.isfinite, _unpacked(mended[place]).values()), default=-math.inf)
        if peak > logged or (peak < logged and _NONE not in mended[place]):
            mended += _NONE * ((place.stop - len(mended)) // _LOSS.size)
            mended[place] = _NONE * len(steps)
            damaged.append(steps)
    return bytes(mended), damaged


def is_same_loss(one: float, other: float) -> bool:
    return one == other or (math.isnan(one) and math.isnan(other))


def first_difference(found: Mapping[int, float], recorded: Mapping[int, float]) -> int | None:
    return next((step for step, loss in found.items() if not is_same_loss(loss, recorded.get(step, loss))), None)


class LossFile:
    def __init__(self, path: Path, earlier: Mapping[int, float], why_different: str) -> None:
        """`earlier` are the losses of steps that a killed process took after its last checkpoint."""
        self.file, self.why_different = path.open("ab", buffering=0), why_different
        self.steps = path.stat().st_size // _LOSS.size
        self.earlier = earlier

    def add(self, losses: Mapping[int, float]) -> None:
        """The steps come in order."""
        content = bytearray()
        for step, loss in losses.items():
            content += _NONE * (step - self.steps) + _LOSS.pack(loss or -0.0)
            self.steps = step + 1
        try:
            self.file.write(content)
        except OSError as error:
            raise write_error(Path(self.file.name), error) from error
        if self.earlier and (first := first_difference(losses, self.earlier)) is not None:
            log.warning(
                f"Step {first} now has the loss {losses[first]!r}, and had {self.earlier[first]!r} before the run was "
                f"cut off, so this resume does not repeat it exactly. {self.why_different}"
            )
            self.earlier = {}
