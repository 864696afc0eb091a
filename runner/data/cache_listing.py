"""What the caches hold, and removing it."""

import json
import os
import shutil
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from runner.data.cache import MANIFEST
from runner.data.digests import digest
from runner.data.download import cache_dir
from runner.errors import RunError


@dataclass(frozen=True)
class Entry:
    path: Path
    source: str  # what it was made from, if that is known
    size: int
    last_use: float

    @property
    def name(self) -> str:
        """Entries of one kind and source share it."""
        return self.path.parent.name + (f"/{digest(self.source)[:6]}" if self.source else "")

    def remove(self) -> bool:
        """False if a job is building it."""
        lock = self.path.with_suffix(".lock")
        try:
            with FileLock(lock, blocking=False) if lock.exists() else nullcontext(), suppress(FileNotFoundError):
                if self.path.is_dir() and not self.path.is_symlink():
                    shutil.rmtree(self.path)
                else:
                    self.path.unlink()
        except Timeout:
            return False
        except OSError as error:
            raise RunError(f"Cannot remove {self.path}: {error.strerror}.") from error
        return True


def entries() -> list[Entry]:
    return [_entry(path) for path in sorted(cache_dir("").glob("*/*")) if path.suffix != ".lock"]


def _entry(path: Path) -> Entry:
    source, size, last_use = "", 0, 0.0
    with suppress(OSError, ValueError, LookupError, TypeError):
        source = str(json.loads((path / MANIFEST).read_bytes())["source"])
    is_folder = os.path.isdir(path) and not path.is_symlink()
    for file in path.rglob("*") if is_folder else [path]:
        with suppress(OSError):  # A job may have removed it.
            if not file.is_dir():
                status = file.lstat()
                # Images and downloads have only their access times. A manifest's is that of this listing.
                last_use = max(last_use, status.st_mtime, 0 if file.name == MANIFEST else status.st_atime)
                size += status.st_size
    with suppress(OSError):
        last_use = last_use or path.lstat().st_mtime
    return Entry(path, source, size, last_use)
