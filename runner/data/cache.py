"""A cache of folders. Each is built once on a machine, even if several jobs ask at once or a builder is killed."""

import errno
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from runner.data.digests import digest
from runner.data.download import cache_dir
from runner.errors import ConfigError

log = logging.getLogger(__name__)
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.ENOLCK)


def stamp(path: Path) -> tuple[str, int, int, int]:
    """What shows that a file has changed. `cp -p` and rsync put the time of modification back, but not the ctime."""
    status = path.stat()
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cached(kind: str, identity: Sequence[object], build: Callable[[Path], None]) -> Path:
    """The folder for `identity`, whose parts `digest` must take. If there is none, `build` fills an empty one."""
    root = cache_dir(kind).absolute()
    folder = root / digest(*identity)
    if os.path.isdir(folder):
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            if not folder.is_dir():
                _clear_leftovers(root)
                _build(folder, build)
    except OSError as error:
        named = Path(os.fsdecode(error.filename)) if isinstance(error.filename, str | bytes | Path) else None
        is_cache = named and (named.is_relative_to(root) or named in root.parents)
        if error.errno not in _WRITE_ERRORS and not is_cache:
            raise  # It is about what `build` reads.
        raise ConfigError(
            f"Cannot write to the cache in {root}: {error.strerror or error}.\n"
            "Free some space there, or set XDG_CACHE_HOME to a folder that has room and can be written."
        ) from error
    return folder


def _locked(folder: Path) -> AbstractContextManager[object]:
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        return lock.acquire(timeout=2)
    except Timeout:
        log.info(f"Waiting for another job, which is building {folder}.")
        return lock.acquire()


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        build(partial)
        for path in filter(Path.is_file, partial.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # Or a power cut could leave a finished folder of empty files.
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _clear_leftovers(root: Path) -> None:
    """Remove half-built folders whose builder was killed, which shows in their locks being free."""
    for partial in root.glob("*.partial"):
        with suppress(Timeout, PermissionError), FileLock(partial.with_suffix(".lock"), blocking=False):
            shutil.rmtree(partial, ignore_errors=True)
