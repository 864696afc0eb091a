"""Seeing the torch functions that users' code calls."""

import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode


class Operation(NamedTuple):
    name: str  # without underscores around it, so `a - b`, `a.sub_(b)` and `torch.sub(a, b)` are all "sub"
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    result: Any

    def argument(self, position: int, name: str, default: object = None) -> Any:
        return self.arguments[position] if position < len(self.arguments) else self.keywords.get(name, default)


class Operations(TorchFunctionMode):
    """Inside, each of `watchers` is told of each call, but not of the calls that this makes in turn."""

    def __init__(self, *watchers: Callable[[Operation], None]) -> None:
        super().__init__()
        self.watchers = watchers

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for watch in self.watchers:
            watch(Operation(getattr(func, "__name__", "").strip("_"), args, kwargs or {}, result))
        return result


def calling_line() -> str:
    """The file and line that have called the operation which a watcher is being told of."""
    inside = (Path(torch.__file__).parent, Path(__file__).parent)
    frame = next(
        f for f in reversed(traceback.extract_stack()) if not any(map(Path(f.filename).is_relative_to, inside))
    )
    return f"{frame.filename.removeprefix(os.getcwd() + os.sep)}:{frame.lineno}"
