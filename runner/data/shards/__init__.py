"""Data that does not fit in memory, read from its own files through `Shards`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runner.data.shards.dataset import Shards

__all__ = ["Shards"]


def __getattr__(name: str) -> object:
    # Processes that only read records are spared the import of torch.
    if name != "Shards":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from runner.data.shards.dataset import Shards

    return Shards


def __dir__() -> list[str]:
    return __all__
