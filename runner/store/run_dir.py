"""The layout of a run directory, its `run.json` and its lock."""

import errno
import fcntl
import json
import logging
import os
import re
import shlex
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Unpack, cast

from runner.errors import ConfigError
from runner.store.moved import with_current_targets
from runner.store.record import Progress, RunRecord, Status
from runner.store.redaction import redact
from runner.system.files import atomic, refuse_url, write_json

log = logging.getLogger(__name__)
FORMAT = 5
SWEEP_FILE = "sweep.json"


class Torn(ConfigError):
    """A run.json that is no longer JSON."""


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
        if isinstance(error, ValueError) and path.name == "run.json":
            raise Torn(f"Cannot read {path}: it is damaged. To repair it: {resume_command(path.parent)}") from error
        raise ConfigError(f"Cannot read {path}: {error}") from error
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise ConfigError(f'{path} has no "format" number, so runner did not write it.')
    check_format(record["format"], path)
    return with_current_targets(record)


def keep_damaged(path: Path) -> Path:
    """Copy a torn file to a name beside it that no other torn file has."""
    content = path.read_bytes()
    names = (path.with_name(f"{path.name}.damaged{f'.{number}' if number else ''}") for number in count())
    kept = next(name for name in names if not name.exists() or name.read_bytes() == content)
    with atomic(kept) as temporary:
        temporary.write_bytes(content)
    return kept


def parse_row(line: bytes) -> dict[str, Any] | None:
    """A line of metrics.jsonl, or None if it is torn."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("iter"), int) else None


def row_kind(row: dict[str, Any]) -> str:
    """The word that begins the row's line in train.log; empty for numbers from `run.log`."""
    splits = (name.partition("/")[0] for name in row if name.startswith(("val/", "test/")))
    return "json_stats" if "eta" in row else next(splits, "")


def timestamp() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def resume_command(directory: Path) -> str:
    return f"python -m runner resume {shlex.quote(str(directory))}"


def refuse_mirror(path: str | Path) -> None:
    """For a path that should hold runs, and does not."""
    refuse_url("This command", path, "To download a mirror, use `runner resume URL hydra.run.dir=DIR`.")


def refuse_occupied(directory: Path, key: str) -> None:
    refuse_url(key, directory, "Give a folder on this machine. checkpoint.mirror=URL keeps a copy of a run elsewhere.")
    if (directory / "run.json").exists() or (directory / SWEEP_FILE).exists():
        raise ConfigError(
            f"{key}: {directory} already holds a run or a sweep, which is never overwritten.\n"
            f"Choose another directory, or continue it: {resume_command(directory)}"
        )
    run = RunDir(directory)
    for path in (
        run.log,
        run.metrics,
        run.losses,
        run.summary,
        run.checkpoints,
        run.weights,
        directory / "tensorboard",
    ):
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
        with suppress(OSError):  # For `runner status` alone.
            os.ftruncate(descriptor, os.write(descriptor, socket.gethostname().encode()))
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


def lock_host(directory: Path) -> str | None:
    """The host that took the lock last. As with `is_locked`, the holder must not ask."""
    try:
        return (directory / ".lock").read_text(errors="replace").strip("\0") or None
    except OSError:
        return None


def show_life(directory: Path) -> None:
    with suppress(OSError):
        os.utime(directory / ".lock")  # Closing a descriptor of the file would release the lock. This opens none.


def await_unlocked(directory: Path, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while (held := is_locked(directory)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not held


def refuse_running(directory: Path) -> None:
    if not await_unlocked(directory, 2):  # A process that was just killed holds its lock until its last thread ends.
        raise _still_running(directory)


def _still_running(directory: Path) -> ConfigError:
    return ConfigError(f"{directory} is still running in another process. Wait for it, or stop it first.")


def refuse_average(directory: str | Path, record: RunRecord, lacks: str) -> None:
    if average := record.get("average"):
        raise ConfigError(
            f"{directory} holds the mean of other runs' weights and took no steps itself, so it has no {lacks}.\n"
            f"Use one of its runs, such as {average['of'][0]['directory']}, or train from it with init_from={directory}"
        )


class RunDir:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        self.record_file = self.path / "run.json"
        self.log = self.path / "train.log"
        self.metrics = self.path / "metrics.jsonl"
        self.losses = self.path / "losses.bin"
        self.summary = self.path / "summary.txt"
        self.checkpoints = self.path / "checkpoints"
        self.best = self.checkpoints / "best.pt"
        self.cleaned = self.checkpoints / "cleaned.pt"  # what `runner clean` has kept of the last checkpoint
        self.weights = self.path / "model.safetensors"
        self.shared_record = self.path / ".shared.json"  # a job's run.json when it branched off a shared job
        self.length_mark = self.path / ".read_length"  # users' code has asked how long the run is
        self.failure_mark = self.path / ".failed"
        self.out_of_time_mark = self.path / ".out_of_time"

    def exists(self) -> bool:
        return self.record_file.exists()

    def read(self) -> RunRecord:
        if not self.exists():
            refuse_mirror(self.path)
            inside = "It is a sweep: name one of its jobs." if (self.path / SWEEP_FILE).exists() else ""
            raise ConfigError(
                f"{self.path} is not a run directory: it has no run.json. "
                + (inside or "Give the directory that training printed.")
            )
        return cast(RunRecord, read_record(self.record_file))

    def require_steps(self, lacks: str) -> None:
        refuse_average(self.path, self.read(), lacks)

    def cleaning_note(self) -> str:
        """A sentence for an error about a checkpoint that is not there."""
        return " It was cleaned: `runner clean` has removed its checkpoints." if self.cleaned.exists() else ""

    def status(self) -> str:
        try:
            return self.read()["status"] if self.exists() else "not started"
        except Torn:
            return "unreadable"

    def mark_out_of_time(self, is_so: bool) -> None:
        """Notes that a limit of time or steps stopped the run, for a sweep that cannot see the job's exit code."""
        with suppress(OSError):
            if is_so:
                self.out_of_time_mark.touch()
            else:
                self.out_of_time_mark.unlink()

    def write(self, record: RunRecord) -> None:
        write_json(self.record_file, record)

    def update(self, **changes: Unpack[RunRecord]) -> None:
        self.write(self.read() | changes)

    def end(self, status: Status, error: str | None = None, **progress: Unpack[Progress]) -> None:
        self.update(**progress, status=status, error=error and redact(error), ended=timestamp())

    def checkpoint_files(self) -> list[tuple[int, Path]]:
        """The numbered checkpoints with their steps, newest first."""
        found = []
        for path in self.checkpoints.glob("*.pt"):
            if match := re.search(r"_iter_(\d+)\.pt$", path.name):
                found.append((int(match[1]), path))
        return sorted(found, reverse=True)

    def lines(self) -> Iterator[tuple[dict[str, Any] | None, bool]]:
        """For each line of metrics.jsonl, its row if it has one, and whether the line is whole."""
        with suppress(FileNotFoundError), self.metrics.open("rb") as lines:
            for line in lines:
                _, hole, rest = line.rpartition(b"\0")  # A power cut leaves zeros, and a whole row may follow them.
                row = parse_row(rest)
                yield row, row is not None and not hole and line.endswith(b"\n")

    def rows(self) -> Iterator[dict[str, Any]]:
        """The rows of metrics.jsonl that are whole."""
        torn, last_whole = 0, True
        for row, last_whole in self.lines():
            torn += not last_whole
            if row:
                yield row
        emptied = self.weights.exists() and self.metrics.exists() and not self.metrics.stat().st_size
        # A live run may be in the middle of its last line.
        if emptied or torn > (not last_whole and self.status() == "running"):
            log.warning(f"{self.metrics} is damaged, so rows are missing. To repair it: {resume_command(self.path)}")
