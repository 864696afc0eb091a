"""Having a library read its safetensors files as deferred tensors."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Self

from safetensors import safe_open
from torch import Tensor

from runner.config.secrets import environment
from runner.system.internals import dispatch_modes_off
from runner.tensors.deferred.tensor import deferred, is_deferring


class DeferredFile:
    """What transformers and `load_file` use of `safe_open`. The file is mapped only while a tensor is read."""

    def __init__(self, path: str | os.PathLike[str], *_: object, **__: object) -> None:
        self.path = os.path.abspath(path)
        self.file = safe_open(self.path, "pt")
        self.keys, self.offset_keys, self.metadata = self.file.keys, self.file.offset_keys, self.file.metadata

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.__exit__(None, None, None)

    def get_tensor(self, name: str) -> Tensor:
        with dispatch_modes_off():
            mapped = self.file.get_tensor(name)
        return deferred(partial(_read, self.path, name), mapped.shape, mapped.dtype)

    get_slice = get_tensor

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self.offset_keys()}


@contextmanager
def files_deferred(module: str) -> Iterator[None]:
    """While a model is deferred, so are the files that `module` opens. Neither library has a hook for this."""
    names = vars(importlib.import_module(module)) if is_deferring.get() else {}
    if names.get("safe_open") is not safe_open:
        yield
        return
    names["safe_open"] = DeferredFile
    try:
        with environment({"HF_DEACTIVATE_ASYNC_LOAD": "1"}):  # Operations must be recorded in one order.
            yield
    finally:
        names["safe_open"] = safe_open


def _read(path: str, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)
