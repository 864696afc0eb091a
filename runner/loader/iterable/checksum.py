"""A running checksum of samples, cheap enough to take of every one."""

from collections.abc import Mapping
from contextlib import suppress
from zlib import crc32

import numpy as np
import torch

_DEPTH = 8
_NUMBERS = {int, float, bool, type(None)}


def checksum(value: object, before: int, depth: int = _DEPTH) -> int:
    if isinstance(value, torch.Tensor):
        dense = value.dequantize() if value.is_quantized else value.to_dense()
        return crc32((dense.float() if dense.dtype == torch.bfloat16 else dense).numpy(force=True).tobytes(), before)
    if isinstance(value, bytes | bytearray):
        return crc32(value, before)
    if isinstance(value, str):
        text = value.rpartition("/")[2] if value.startswith(("/", "file:")) else value  # A move changes a path.
        return crc32(text.encode(errors="replace") + b"\0", before)
    if type(value) in _NUMBERS or (type(value) in (list, tuple) and set(map(type, value)) <= _NUMBERS):  # type: ignore[call-overload]
        return crc32(f"{value!r},".encode(), before)
    if hasattr(value, "__array_interface__") and not (array := np.asarray(value)).dtype.hasobject:
        return crc32(array.tobytes(), before)
    for part in _parts(value) if depth else ():
        before = checksum(part, before, depth - 1)
    return before


def _parts(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    if isinstance(value, set | frozenset):
        return [sorted(checksum(entry, 0) for entry in value)]
    with suppress(TypeError):  # It refuses to be pickled.
        if (state := value.__getstate__()) is not None:
            return [state]
    return [repr(value).partition(" at 0x")[0]]
