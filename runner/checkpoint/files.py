"""Writing and reading checkpoint files. Nothing is ever unpickled unsafely."""

import logging
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.shards.folders import folder_of, require_files, storable, with_shards
from runner.checkpoint.shards.lazy_tensor import OpenFile, is_large
from runner.checkpoint.shards.single_files import is_same_file, lazy_pickle
from runner.checkpoint.shards.tree import KeyPath, grows_with_model
from runner.errors import ConfigError
from runner.parallel.group import Group
from runner.store.run_dir import RunDir, check_format
from runner.system.files import atomic

log = logging.getLogger(__name__)


class Damaged(ConfigError):
    """A file that should hold tensors does not read."""


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    with atomic(path) as temporary, temporary.open("wb") as file:
        try:
            torch.save(storable(content), file)
        except RuntimeError as error:  # Closing the archive fails too, which hides a full disk.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_tensors(path: Path, lazily: Callable[[KeyPath], bool] | None = None) -> Any:
    """The content of a file that `torch.save` wrote. In a large one, the tensors that `lazily` picks stay there."""
    with _reading(path):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums.
                if any(entry.CRC for entry in archive.infolist()) and (entry := archive.testzip()):
                    raise ValueError(f"wrong checksum in {entry}")
                stored = all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
            if lazily and stored and is_large(path.stat().st_size):
                opened, content = OpenFile(path), torch.load(path, map_location="cpu", weights_only=True, mmap=True)
                return lazy_pickle(opened, content, lazily) if is_same_file(opened, path) else content
        return torch.load(path, map_location="cpu", weights_only=True)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise Damaged(
            f"{path} is damaged, or holds objects other than tensors, and loading those could run code. "
            "Save the weights alone: torch.save(model.state_dict(), path)."
        ) from error
    except MemoryError:
        raise
    except PermissionError as error:
        raise ConfigError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except Exception as error:
        reason = str(error).partition(". ")[0] or type(error).__name__
        raise Damaged(f"{path} is damaged ({reason}).") from error


def read_checkpoint(path: Path, share: slice = slice(None)) -> dict[str, Any]:
    """The same dict for a whole file and a sharded one. `share`: the shard files whose checksums to verify."""
    return as_checkpoint(path, read_tensors(path, grows_with_model), share)


def as_checkpoint(path: Path, content: Any, share: slice = slice(None)) -> dict[str, Any]:
    if isinstance(content, dict):
        check_format(content.get("format"), path)
    if not (isinstance(content, dict) and {"format", "step", "model", "state"} <= content.keys()):
        raise Damaged(f"{path} is not a checkpoint of runner.")
    with _reading(path):
        return with_shards(path, content, share) if "shards" in content else content


def step_of(path: Path) -> int | None:
    """A checkpoint's step, without reading its tensors. None if it is absent or does not open."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if index := content.get("shards"):
            require_files(folder_of(path, index), index)
        return content["step"]
    except Exception:
        return None


def newest_checkpoint(run: RunDir, group: Group | None = None) -> tuple[dict[str, Any] | None, list[Path]]:
    """The newest checkpoint that reads, and the damaged ones that were passed over for it.

    With a `group`, every rank calls this, and they divide the checking of shards among them.
    """
    group = group or Group()
    damaged: list[Path] = []
    while True:
        content, damage = None, None
        with group.together():
            if path := next((path for _, path in run.checkpoint_files() if path not in damaged), None):
                try:
                    content = read_checkpoint(path, slice(group.rank, None, group.size))
                except Damaged as error:
                    damage = path.name, str(error)
        if not (damage := next(filter(None, group.gather(damage)), None)):
            return content, damaged
        log.warning(f"Passing over a checkpoint: {damage[1]}")
        damaged.append(run.checkpoints / damage[0])
