"""A copy of the user's code, as it lies in the directory of a run or a sweep."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TypedDict

from runner.errors import ConfigError, listed
from runner.store.record import Code, Git, RunRecord
from runner.system.files import link_or_copy, write_error

MANIFEST = "code.json"


class Manifest(TypedDict):
    files: dict[str, str]  # the digest of each, by its `name_of`
    left_out: dict[str, str]  # and why
    git: Git | None


@dataclass
class Copy:
    path: Path

    @cached_property
    def manifest(self) -> Manifest:
        try:
            return json.loads((self.path / MANIFEST).read_bytes())
        except (OSError, ValueError) as error:
            raise self._damaged(MANIFEST) from error

    def source(self, name: str) -> bytes:
        source = read(self.path / place_of(name))
        if source is None or digest(source) != self.manifest["files"][name]:
            raise self._damaged(place_of(name))
        return source

    def share(self, directory: Path) -> "Copy":
        """The same copy in another directory, whole, and taking no room where files can be linked."""
        temporary = _temporary(directory)
        shutil.copytree(self.path, temporary, copy_function=link_or_copy)
        return _publish(temporary)

    def _damaged(self, name: str) -> ConfigError:
        return ConfigError(
            f"{self.path / name} is missing or has been changed. Restore it, or use your current code with "
            "--current-code."
        )


def latest_copy(directory: Path) -> Copy | None:
    """`code/`, or the last of `code.2/`, `code.3/`, ... that resumes with other code have added."""
    found = [path.parent for pattern in ("code", "code.[0-9]*") for path in directory.glob(f"{pattern}/{MANIFEST}")]
    return Copy(max(found, key=lambda path: (len(path.name), path.name))) if found else None


def write_copy(directory: Path, files: Mapping[str, bytes]) -> Copy:
    temporary = _temporary(directory)
    try:
        for place, content in files.items():
            (temporary / place).parent.mkdir(parents=True, exist_ok=True)
            (temporary / place).write_bytes(content)
        return _publish(temporary)
    except OSError as error:
        shutil.rmtree(temporary, ignore_errors=True)
        raise write_error(directory / "code", error) from error


def name_of(path: str, home: str) -> str:
    """A file's name in the manifest. Inside the working directory it is relative, so that the project can move."""
    return path.removeprefix(os.path.join(os.path.realpath(home), ""))


def path_of(name: str, home: str) -> str:
    return os.path.join(os.path.realpath(home), name)


def place_of(name: str) -> str:
    return f"_elsewhere{name}" if os.path.isabs(name) else name


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def read(path: str | Path) -> bytes | None:
    try:
        return Path(path).read_bytes()
    except OSError:
        return None


def changed_files(files: Mapping[str, str], home: str) -> list[str]:
    """Those of `files` that have changed or gone since their digests were taken."""
    today = {name: read(path_of(name, home)) for name in files}
    return [
        f"{name} (gone)" if source is None else name
        for name, source in today.items()
        if source is None or digest(source) != files[name]
    ]


def last_code(record: RunRecord) -> Code | None:
    """None for a run from before code was recorded."""
    return record["resumes"][-1].get("code") if record.get("resumes") else record.get("code")


def code_notice(record: RunRecord, home: str, stored: bool, choice: str) -> str | None:
    """A warning if the code has changed since the run last trained. `choice` is the option for the stored code."""
    if not ((code := last_code(record)) and (changed := changed_files(code["files"], home))):
        return None
    used = "The stored code is used." if stored else f"Your current code is used; {choice} uses the run's own copy."
    return f"The code has changed since the run last trained: {listed(changed)}. {used}"


def _temporary(directory: Path) -> Path:
    shutil.rmtree(path := directory / ".code-unfinished", ignore_errors=True)  # A kill may have left one.
    return path


def _publish(temporary: Path) -> Copy:
    places = (temporary.with_name(f"code.{n}" if n > 1 else "code") for n in count(1))
    return Copy(temporary.rename(next(path for path in places if not os.path.lexists(path))))
