"""Downloading a file with a progress bar, and keeping it only if it is the right one."""

import http.client
import logging
import os
import urllib.request
from collections.abc import Callable
from pathlib import Path

from rich.progress import DownloadColumn, Progress

from runner.errors import ConfigError
from runner.system.files import atomic
from runner.system.terminal import console

log = logging.getLogger(__name__)


def cache_dir(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "runner", name)


def download(url: str, path: Path, checksum: Callable[[Path], str], expected: str) -> None:
    log.info(f"Downloading {url} to {path}")
    screen = console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with atomic(path) as temporary, Progress(*columns, console=screen, disable=not screen.is_terminal) as bar:
        with temporary.open("wb") as file:
            try:
                with urllib.request.urlopen(url, timeout=60) as response:
                    task = bar.add_task("", total=int(response.headers.get("Content-Length", 0)) or None)
                    while block := response.read(2**16):
                        bar.advance(task, file.write(block))
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise ConfigError(
                    f"Cannot download {url}: {error}.\nPut the file into a folder and name that in data.root."
                ) from error
        if (found := checksum(temporary)) != expected:
            raise ConfigError(f"{url} has the checksum {found}, not {expected}, and was not kept. Try again.")
