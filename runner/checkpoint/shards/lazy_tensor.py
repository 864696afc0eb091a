"""Tensors that stay in their files, and are read each time that they are used."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from runner.errors import ConfigError
from runner.system.internals import tree_map_only

LARGE = 256 * 2**20  # bytes, from which weights are not to be held whole


def is_large(size: int) -> bool:
    return size >= LARGE


def is_dense(value: object) -> bool:
    """Whether this is an ordinary strided tensor with at least one dimension."""
    if not (isinstance(value, Tensor) and type(value) in (Tensor, torch.nn.Parameter)):
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested) and value.ndim > 0


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the host."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


class OpenFile:
    """A file that is kept open, so that its content stays the same even if the path is replaced."""

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, path.open("rb")
        weakref.finalize(self, self.file.close)


@dataclass(frozen=True)
class StoredRows:
    """Some rows of a tensor, which begin `position` bytes into a file."""

    source: Path | OpenFile
    position: int
    rows: range

    def read_into(self, target: memoryview, skipped: int) -> None:
        path = self.source.path if isinstance(self.source, OpenFile) else self.source
        try:
            opened = self.source if isinstance(self.source, OpenFile) else OpenFile(path)
            opened.file.seek(self.position + skipped)
            count = opened.file.readinto(target)
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}. If its run is training, try again.") from error
        if count != len(target):
            raise ConfigError(f"{path} was cut short while it was being read.")


_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout", "nbytes", "itemsize")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "is_meta", "is_sparse", "is_quantized", "is_cuda")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "element_size", "is_floating_point", "is_complex")),
    Tensor.__len__,
}


class LazyTensor(Tensor):
    """Its shape and type cost nothing, `tensor[a:b]` reads those rows, and any other use reads all of it.

    Results are plain tensors, and it keeps none of them unless it is changed in place.
    """

    pieces: Sequence[StoredRows]
    changed: Tensor | None

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, pieces: Sequence[StoredRows]) -> Self:
        self = Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=torch.device("cpu"))
        self.pieces, self.changed = pieces, None
        return self

    def read(self, rows: slice = slice(None)) -> Tensor:
        if self.changed is not None:
            return self.changed[rows]
        wanted, width = range(self.shape[0])[rows], math.prod(self.shape[1:]) * self.dtype.itemsize
        tensor = torch.empty((len(wanted), *self.shape[1:]), dtype=self.dtype, device="cpu")
        for piece in self.pieces if width else ():
            first, end = max(piece.rows.start, wanted.start), min(piece.rows.stop, wanted.stop)
            if first < end:
                target = bytes_of(tensor[first - wanted.start : end - wanted.start])
                piece.read_into(target, (first - piece.rows.start) * width)
        return tensor

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if args and isinstance(args[0], LazyTensor):
            name = getattr(func, "__name__", "")
            if name == "__getitem__" and isinstance(args[1], slice) and args[1].step is None:
                return args[0].read(args[1])
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                args[0].changed = args[0].read()
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.read, (args, kwargs or {}))
        return func(*args, **kwargs or {})
