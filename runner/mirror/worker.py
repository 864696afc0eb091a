"""The process that talks to the storage. It has no torch, and writes each message as a line of JSON.

In the training process, a storage library's threads would take turns with the steps for Python's lock, and its event
loop and connections would be copied into every fork.
"""

import json
import logging
import os
import resource
import select
import sys
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from runner.errors import ConfigError, RunError, brief
from runner.mirror.fetching import fetch, fetch_weights
from runner.mirror.note import NOTE
from runner.mirror.remote import Taken
from runner.mirror.uploading import Uploader
from runner.system.processes import die_with_parent, ignore_stop_signals

log = logging.getLogger("runner.mirror")


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(record.levelname, record.getMessage())


def _say(kind: str, text: str = "") -> None:
    print(json.dumps([kind, text]), flush=True)


def _keep(parent: int, url: str, directory: Path, sweep: str, check: str) -> None:
    def ends_within(seconds: float) -> bool:
        if os.getppid() != parent:  # Only Linux ends a process with its parent.
            sys.exit()
        return bool(select.select([sys.stdin], [], [], seconds)[0])

    ignore_stop_signals()
    with suppress(ValueError, OSError):  # A snapshot holds every shard open.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uploader = Uploader(directory, url, Path(sweep) if sweep else None)
    if check:
        uploader.begin()
    _say("done")
    try:
        uploader.follow(ends_within)
        uploader.finish()
    except Taken as error:
        log.warning(f"checkpoint.mirror: nothing more is uploaded. {error}")


def main(parent: str, work: str, url: str, directory: str, *more: str) -> None:
    die_with_parent(int(parent))
    log.addHandler(_ToParent())
    log.setLevel(logging.INFO)
    try:
        if work == "keep":
            return _keep(int(parent), url, Path(directory), *more)
        with FileLock(Path(directory, f"{NOTE}.lock")):  # Each rank may ask for the same download.
            _say("done", str({"run": fetch, "weights": fetch_weights}[work](url, Path(directory))))
    except (ConfigError, RunError) as error:
        _say("refused", str(error))
    except Exception as error:  # Each storage's library has errors of its own.
        verb = "write to" if work == "keep" else "read"
        _say("refused", f"Cannot {verb} {url} ({brief(error)}). Check the URL, the credentials and the network.")


if __name__ == "__main__":
    main(*sys.argv[1:])
