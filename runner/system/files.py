"""Writing files whole or not at all."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runner.errors import ConfigError, RunError

TEMPORARY = ".*.partial"
_SCHEME = re.compile(r"(?:^|/)([a-zA-Z][a-zA-Z0-9+]+):/")  # also once `Path` has made it absolute, and dropped a slash


def refuse_url(key: str, path: str | Path, advice: str = "Give a path on this machine, or mount the store.") -> None:
    """Or s3://bucket would be a local folder named "s3:". The URL is not repeated, since it may hold a password."""
    if found := _SCHEME.search(str(path)):
        raise ConfigError(f"{key} takes a local path, not a URL ({found[1]}://). {advice}")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to; it becomes `path` once the block ends without an error."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        sync(temporary)
        os.replace(temporary, path)
        sync(path.parent)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        if temporary.exists():
            temporary.unlink()


def write_error(path: Path, error: OSError) -> RunError:
    return RunError(
        f"Cannot write {path}: {error.strerror or error}.\n"
        "Files written earlier are intact. Free some disk space, or check the permissions, and try again."
    )


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def finite(values: dict[str, Any]) -> dict[str, Any]:
    """`values` with null for each number that JSON cannot hold."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(source, target)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
