"""Reading and writing ordinary safetensors and `torch.save` files one tensor at a time."""

import json
import math
import os
from collections.abc import Callable, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors.torch import save
from torch import Tensor

from runner.checkpoint.shards.lazy_tensor import LazyTensor, OpenFile, StoredRows, is_dense
from runner.checkpoint.shards.tree import KeyPath, mapped

METADATA = "__metadata__"


def read_header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """A safetensors file's header, and where the tensors begin."""
    length = int.from_bytes(file.read(8), "little")
    if length > os.fstat(file.fileno()).st_size:
        raise ValueError("its header is longer than the file")
    return json.loads(file.read(length)), 8 + length


def header_for(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> tuple[bytes, list[str]]:
    """What safetensors would write ahead of these tensors, and their order. It has no call that writes in pieces."""
    samples = {name: torch.empty((1,) * t.ndim, dtype=t.dtype, device="cpu") for name, t in tensors.items()}
    small = save(samples, metadata)
    header, end = json.loads(small[8 : 8 + int.from_bytes(small[:8], "little")]), 0
    order = [name for name in header if name != METADATA]
    for name in order:
        tensor, entry, start = tensors[name], header[name], end
        end += math.prod(tensor.shape) * tensor.dtype.itemsize
        entry["shape"] = [size * packed for size, packed in zip(tensor.shape, entry["shape"], strict=True)]
        entry["data_offsets"] = [start, end]
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, order


def lazy_safetensors(opened: OpenFile, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replaces memory-mapped `tensors` by lazy ones. Mapped pages would stay in memory until all tensors are freed."""
    header, start = read_header(opened.file)
    return {name: _lazy(t, opened, start + header[name]["data_offsets"][0]) for name, t in tensors.items()}


def lazy_pickle(opened: OpenFile, content: Any, wanted: Callable[[KeyPath], bool]) -> Any:
    """Like `lazy_safetensors`, for the memory-mapped `content` of a file that `torch.save` wrote."""
    try:
        outline = torch.load(opened.file, map_location="meta", weights_only=True)
    except RuntimeError:  # Quantized tensors have no meta form. The mapped content works too.
        return content

    def change(place: KeyPath, value: Any) -> Any:
        if not (is_dense(value) and place):
            return value
        if not wanted(place):
            return value.clone()  # Whoever keeps it should not keep the file mapped.
        start = getattr(reduce(getitem, place, outline).untyped_storage(), "_checkpoint_offset", None)
        return value if start is None else _lazy(value, opened, start + value.storage_offset() * value.itemsize)

    return mapped(content, change)


def is_same_file(opened: OpenFile, path: Path) -> bool:
    return os.path.samestat(os.fstat(opened.file.fileno()), path.stat())


def _lazy(tensor: Tensor, opened: OpenFile, position: int) -> Tensor:
    if not (tensor.ndim and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        return tensor
    return LazyTensor(tensor.shape, tensor.dtype, [StoredRows(opened, position, range(len(tensor)))])
