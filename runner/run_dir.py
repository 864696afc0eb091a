"""The layout of a run directory, its `run.json` and its lock."""

import errno
import fcntl
import json
import os
import re
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, Unpack, cast

from runner.errors import ConfigError
from runner.files import write_json
from runner.record import RunRecord

FORMAT = 2
SWEEP_FILE = "sweep.json"


def check_format(found: Any, path: Path) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise ConfigError(
            f"{path} has format {found}, and this version of runner reads up to format {FORMAT}.\n"
            "A newer runner wrote it: upgrade to open it."
        )


def read_record(path: Path) -> dict[str, Any]:
    """The content of a `run.json` or `sweep.json`."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from error
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise ConfigError(f'{path} has no "format" number, so runner did not write it.')
    check_format(record["format"], path)
    return record


def timestamp() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def resume_command(directory: Path) -> str:
    return f"python -m runner resume {shlex.quote(str(directory))}"


def refuse_occupied(directory: Path, key: str) -> None:
    if (directory / "run.json").exists() or (directory / SWEEP_FILE).exists():
        raise ConfigError(
            f"{key}: {directory} already holds a run or a sweep, which is never overwritten.\n"
            f"Choose another directory, or continue it: {resume_command(directory)}"
        )
    run = RunDir(directory)
    for path in (run.log, run.metrics, run.summary, run.checkpoints, run.weights, directory / "tensorboard"):
        if path.exists():
            raise ConfigError(f"{key}: {path} exists, and a run would write over it. Choose another directory.")


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Hold the directory's lock. It is a POSIX lock: children do not inherit it, and it dies with us."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise ConfigError(f"Cannot write to {directory}: {error.strerror}. Choose a writable directory.") from error
    try:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise _still_running(directory) from error
            raise ConfigError(
                f"Cannot lock {directory}: {error.strerror}. Choose a file system with POSIX locks."
            ) from error
        yield
    finally:
        os.close(descriptor)


def is_locked(directory: Path) -> bool:
    """Whether another process holds the lock. The holder must not ask: closing the file would release it."""
    try:
        descriptor = os.open(directory / ".lock", os.O_RDONLY)
    except OSError:
        return False
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    finally:
        os.close(descriptor)
    return False


def refuse_running(directory: Path) -> None:
    # A process that has just been killed keeps its lock until its last thread is gone.
    deadline = time.monotonic() + 2
    while is_locked(directory):
        if time.monotonic() > deadline:
            raise _still_running(directory)
        time.sleep(0.02)


def _still_running(directory: Path) -> ConfigError:
    return ConfigError(f"{directory} is still running in another process. Wait for it, or stop it first.")


class RunDir:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        self.record_file = self.path / "run.json"
        self.log = self.path / "train.log"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.txt"
        self.checkpoints = self.path / "checkpoints"
        self.best = self.checkpoints / "best.pt"
        self.weights = self.path / "model.safetensors"
        self.failure_mark = self.path / ".failed"

    def exists(self) -> bool:
        return self.record_file.exists()

    def read(self) -> RunRecord:
        if not self.exists():
            inside = "It is a sweep: name one of its jobs." if (self.path / SWEEP_FILE).exists() else ""
            raise ConfigError(
                f"{self.path} is not a run directory: it has no run.json. "
                + (inside or "Give the directory that training printed.")
            )
        return cast(RunRecord, read_record(self.record_file))

    def write(self, record: RunRecord) -> None:
        """This and `update` are for `Recorder`."""
        write_json(self.record_file, record)

    def update(self, **changes: Unpack[RunRecord]) -> None:
        self.write(self.read() | changes)

    def checkpoint_files(self) -> list[tuple[int, Path]]:
        """The numbered checkpoints with their steps, newest first."""
        found = []
        for path in self.checkpoints.glob("*.pt"):
            if match := re.search(r"_iter_(\d+)\.pt$", path.name):
                found.append((int(match[1]), path))
        return sorted(found, reverse=True)

    def rows(self) -> Iterator[dict[str, Any]]:
        """The rows of metrics.jsonl, without a line that a kill cut short."""
        if not self.metrics.exists():
            return
        with self.metrics.open("rb") as lines:
            for line in lines:
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                if isinstance(row, dict) and "iter" in row:
                    yield row
