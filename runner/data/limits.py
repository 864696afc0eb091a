"""Refusing a file before it is read."""

import os
from pathlib import Path

from runner.errors import ConfigError


def check_file(path: Path, max_mib: int, what: str) -> None:
    if not os.path.isfile(path):  # Path.is_file raises an error for a name that is too long.
        raise ConfigError(f"{path.absolute()} does not exist or is not a file; it should be {what}.")
    if (size := path.stat().st_size / 2**20) > max_mib:
        raise ConfigError(f"{path} has {size:,.0f} MiB, and the limit for {what} is {max_mib:,} MiB. Make it smaller.")


def check_folder(key: str, folder: str | Path) -> Path:
    path = Path(folder).expanduser()
    if not os.path.isdir(path):
        raise ConfigError(f"{key}: {path.absolute()} is not a directory.")
    return path
