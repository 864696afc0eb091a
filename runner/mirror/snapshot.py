"""A directory's files as they were at one moment. They are held open, since the run may delete them meanwhile."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from runner.store.run_dir import SWEEP_FILE
from runner.store.tags import TAGS_FILE

SHARDS = "checkpoints/shards/"
_RECORDS = ("run.json", SWEEP_FILE, TAGS_FILE, "checkpoints/*.pt")
# Only what runner writes: a run's directory may also be a project's, with data and keys. The losses come after the
# rows, which are checked against them.
_KEPT = (
    *_RECORDS,
    *(f"{folder}/**/*" for folder in ("checkpoints/shards", "code", "code.[0-9]*", ".hydra", ".jobs", "tensorboard")),
    *("model.safetensors", "summary.txt", "train.log", "output.log", "metrics.jsonl", "losses.bin"),
    *("arrays/**/*", "evaluations.jsonl", "evidence.json", "exports.jsonl"),
    *("multirun.yaml", "leaderboard.csv", "wandb_run_id", "mlflow_run_id"),
    *(".shared.json", ".read_length", ".out_of_time"),
)
_SMALL = 2**16  # Such a file can change twice within one tick of the file system's clock.


@dataclass
class Held:
    file: BinaryIO
    size: int  # A log may have grown since.
    stamp: str


def stamp_of(file: BinaryIO) -> str:
    """Changes when the file does."""
    status = os.fstat(file.fileno())
    if status.st_size > _SMALL:
        return f"{status.st_size} {status.st_mtime_ns}"
    return f"{status.st_size} crc {zlib.crc32(os.pread(file.fileno(), status.st_size, 0))}"


def version(directory: Path) -> set[tuple[Path, int, int]]:
    """Changes with each checkpoint and each update of a record, but not with each line of a log."""
    found = set()
    for path in (path for pattern in _RECORDS for path in directory.glob(pattern)):
        with suppress(FileNotFoundError):
            status = path.stat()
            found.add((path, status.st_ino, status.st_mtime_ns))
    return found


@contextmanager
def snapshot(directory: Path) -> Iterator[dict[str, Held]]:
    """What a kill at this moment would leave, by relative name, without shards that no checkpoint names."""
    while True:
        with ExitStack() as stack:
            before, files = version(directory), {}
            for path in (path for pattern in _KEPT for path in directory.glob(pattern)):
                if not path.name.endswith(".partial") and "__pycache__" not in path.parts:
                    with suppress(FileNotFoundError, IsADirectoryError):
                        file = stack.enter_context(path.open("rb"))
                        stamp = stamp_of(file)
                        files[str(path.relative_to(directory))] = Held(file, int(stamp.split()[0]), stamp)
            if version(directory) == before:
                shards = [name for name in files if name.startswith(SHARDS)]
                indexes = [held.file for name, held in files.items() if shards and name.endswith(".pt")]
                unnamed = set(shards) - named_shards(shards, indexes)
                yield {name: held for name, held in files.items() if name not in unnamed}
                return


def named_shards(shards: list[str], checkpoints: list[BinaryIO]) -> set[str]:
    """Those of `shards` whose folder one of the checkpoints names. Searching its pickle takes no torch."""
    folders, named = {name.split("/")[2] for name in shards}, set()
    for file in checkpoints:
        with suppress(zipfile.BadZipFile, StopIteration), zipfile.ZipFile(file) as archive:
            content = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
            named |= {folder for folder in folders if folder.encode() in content}
    return {name for name in shards if name.split("/")[2] in named}
