"""What `run.log` takes beside numbers, turned into the three forms that a logger gets."""

import io
import logging
import sys
from numbers import Real
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from runner.errors import RunError
from runner.stats.named_arrays import NamedRows
from runner.stats.pictures import stretched
from runner.stats.reporter import Tracker
from runner.tensors.sharded import is_sharded

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

log = logging.getLogger(__name__)
_warned: WeakKeyDictionary[Tracker, set[str]] = WeakKeyDictionary()
_TAKES = (
    "It takes a number; text; a vector or a matrix; a matplotlib figure; or images: a PIL image, a tensor or array\n"
    "of shape (C, H, W) or (N, C, H, W) with 1 or 3 channels, in floats or uint8, or a list of those."
)


def send(tracker: Tracker, step: int, name: str, value: object) -> None:
    """Give the logger a copy of `value`. It is checked with any logger or none, so that all refuse the same."""
    content: str | list[Tensor] | list[list[float]] | None
    if isinstance(value, str):
        method, content = "text", value.encode(errors="backslashreplace").decode()
    elif isinstance(value, NamedRows):
        method, content = "matrix", value
    elif (content := _images(value)) is not None:
        method = "images"
    elif (content := _rows(value)) is not None:
        method = "matrix"
    else:
        raise RunError(f'run.log("{name}", ...) cannot log {_described(value)}.\n{_TAKES}')
    if content in ([], [[]]):  # such as the mistakes of a batch that had none
        return
    if tracker.has(method):
        tracker.call(method, step, name, content)
    elif name not in (warned := _warned.setdefault(tracker, set())):
        warned.add(name)
        reason = "the run has no logger" if tracker.component is None else f"the logger has no `{method}` method"
        log.warning(f'run.log: "{name}" is not kept, because {reason}. logger=tensorboard keeps it.')


def _images(value: object) -> list[Tensor] | None:
    if isinstance(value, list | tuple):
        images: list[Tensor] = []
        for entry in value:
            if (found := _images(entry)) is None:
                return None
            images += found
        return images
    if _is_a(value, "matplotlib.figure", "Figure"):
        value = _drawn(cast("Figure", value))
    if _is_a(value, "PIL.Image", "Image"):
        value = _pixels(cast("Image", value))
    pixels = _tensor(value)
    if pixels is None or pixels.ndim not in (3, 4) or pixels.shape[-3] not in (1, 3) or 0 in pixels.shape[-2:]:
        return None
    if pixels.is_floating_point():
        pixels = pixels.float()
        pixels = stretched(pixels) if ((pixels < 0) | (pixels > 1)).any() else pixels.nan_to_num(0)
        pixels = (pixels * 255).round().byte()
    if pixels.dtype != torch.uint8:
        return None
    return [pixels] if pixels.ndim == 3 else list(pixels)


def _rows(value: object) -> list[list[float]] | None:
    """A matrix's rows. A vector is one row."""
    entries = _plain(value)
    if not isinstance(entries, list):
        return None
    rows = entries if entries and isinstance(entries[0], list) else [entries]
    if all(
        isinstance(row, list) and len(row) == len(rows[0]) and all(isinstance(x, Real) for x in row) for row in rows
    ):
        return [list(map(float, row)) for row in rows]
    return None


def _plain(value: object) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    tensor = _tensor(value)
    return tensor.tolist() if tensor is not None and tensor.ndim <= 2 else value


def _tensor(value: object) -> Tensor | None:
    """A copy on the CPU: the user may change the original while a logger's thread still holds this."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C"))
    if isinstance(value, Tensor) and not is_sharded(value):
        return value.detach().to_dense().to("cpu", copy=True)
    return None


def _is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: there is no instance of a class whose module is not loaded."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _drawn(figure: "Figure") -> "Image":
    from PIL import Image  # matplotlib depends on it

    figure.savefig(file := io.BytesIO(), format="png")
    return Image.open(file)


def _pixels(image: "Image") -> np.ndarray:
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # More than 8 bits, which `convert` would clip.
        return np.asarray(image, dtype=np.float32)[None]
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L"))[None]
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(on_white)[..., :3].transpose(2, 0, 1)


def _described(value: object) -> str:
    if is_sharded(value):
        return "one rank's shard of a tensor; run.weights() has the whole weights"
    if isinstance(value, Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')} values of shape {tuple(value.shape)}"
    return f"this {type(value).__name__}"
