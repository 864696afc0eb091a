"""A cache of folders. Each is built once on a machine, even if several jobs ask at once or a builder is killed."""

import errno
import json
import logging
import os
import shutil
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from runner.data.digests import digest, file_digest
from runner.data.download import cache_dir
from runner.errors import ConfigError
from runner.system.files import sync

log = logging.getLogger(__name__)
MANIFEST = "manifest.json"  # in each folder. Its time of modification is that of the last use.
_SLOW_BYTES = 2**31
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.ENOLCK)


def stamp(path: Path) -> tuple[str, int, int, int]:
    """What shows that a file has changed. `cp -p` and rsync put the time of modification back, but not the ctime."""
    status = path.stat()
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cached(
    kind: str,
    identity: Sequence[object],
    build: Callable[[Path], None],
    *,
    source: str = "",
    checked_on_read: Collection[str] = (),
) -> Path:
    """The folder for `identity`, whose parts `digest` must take. If there is no sound one, `build` fills an empty one.

    Each call verifies all of its files, apart from large ones that are named as `checked_on_read`: the caller verifies
    what it reads of those, and calls `discard` on a fault. `runner cache` shows `source`.
    """
    root = cache_dir(kind).absolute()
    folder = root / digest(*identity)
    if not _damaged(folder, checked_on_read):
        with suppress(OSError):  # A cache may be read-only.
            os.utime(folder / MANIFEST)
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            if damaged := _damaged(folder, checked_on_read):
                if folder.is_dir():
                    log.warning(f"{damaged} is damaged or missing, so that entry of the cache is built again.")
                    shutil.rmtree(folder)
                _clear_leftovers(root)
                _build(folder, build, source)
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


def cached_from(
    kind: str,
    files: Sequence[Path],
    settings: Sequence[object],
    build: Callable[[Path], None],
    checked_on_read: Collection[str],
) -> Path:
    """`cached`, by the content of `files`. They are read to learn it only when their stamps are new."""
    stamps = list(map(stamp, files))

    def require_unchanged() -> None:
        if changed := [path for path, before in zip(files, stamps, strict=True) if stamp(path) != before]:
            raise ConfigError(f"{changed[0]} changed while it was read. Start again once it is written.")

    def note_content(folder: Path) -> None:
        if sum(size for _, size, _, _ in stamps) > _SLOW_BYTES:
            log.info(f"Reading {files[-1]} to see whether the cache has its content.")
        # The suffixes decide how a file is read.
        (folder / "content").write_text(digest([(path.suffixes[-2:], file_digest(path)) for path in files]))
        require_unchanged()

    def build_unchanged(folder: Path) -> None:
        build(folder)
        require_unchanged()

    content = (cached("checksums", stamps, note_content) / "content").read_text()
    source = os.path.commonpath([path.absolute().parent for path in files])
    return cached(kind, [content, *settings], build_unchanged, source=source, checked_on_read=checked_on_read)


def discard(folder: Path) -> None:
    """Have the next `cached` build this folder again."""
    with suppress(OSError):
        (folder / MANIFEST).unlink()


def _damaged(folder: Path, checked_on_read: Collection[str]) -> Path | None:
    """The first of its files that is not as it was built."""
    path = folder / MANIFEST
    try:
        last_use = path.stat().st_mtime_ns
        for name, (size, expected) in json.loads(path.read_bytes())["files"].items():
            status = (path := folder / name).stat()
            is_trusted = name in checked_on_read and status.st_mtime_ns < last_use
            if status.st_size != size or not (is_trusted or file_digest(path) == expected):
                return path
    except (OSError, ValueError, LookupError, TypeError):
        return path
    return None


def _locked(folder: Path) -> AbstractContextManager[object]:
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        return lock.acquire(timeout=2)
    except Timeout:
        log.info(f"Waiting for another job, which is building {folder}.")
        return lock.acquire()


def _build(folder: Path, build: Callable[[Path], None], source: str) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        build(partial)
        paths = list(filter(Path.is_file, partial.rglob("*")))
        files = {str(path.relative_to(partial)): (path.stat().st_size, file_digest(path)) for path in paths}
        (partial / MANIFEST).write_text(json.dumps({"source": source, "files": files}))
        for path in paths:
            sync(path)  # Or a power cut could leave a finished folder of empty files.
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _clear_leftovers(root: Path) -> None:
    """Remove half-built folders whose builder was killed, which shows in their locks being free."""
    for partial in root.glob("*.partial"):
        with suppress(Timeout, PermissionError), FileLock(partial.with_suffix(".lock"), blocking=False):
            shutil.rmtree(partial, ignore_errors=True)
