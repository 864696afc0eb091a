"""Which source files are the user's own."""

import os
import sysconfig
from collections import deque
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path

MOST_ENTRIES, MOST_IN_FOLDER = 20_000, 2_000
_LIBRARIES = [os.path.realpath(sysconfig.get_path(name)) + os.sep for name in ("stdlib", "platstdlib", "scripts")]
_INSTALLED = {"site-packages", "dist-packages"}
_SKIPPED = {"outputs", "multirun", "__pycache__", "node_modules", *_INSTALLED}
_MARKS = ("pyvenv.cfg", "conda-meta", "run.json", "sweep.json", "code.json")  # of an environment, a run or a copy
_OF_CHECKOUT = ("runner", "hydra_plugins", "tests", "benchmarks", "docs")


@lru_cache(2**14)  # It is asked of every imported module, at each start.
def is_own(path: str) -> bool:
    """Whether a real path lies outside Python, the installed packages and runner."""
    if _INSTALLED.intersection(path.split(os.sep)) or any(map(f"{path}{os.sep}".startswith, _LIBRARIES)):
        return False
    return not any(p.name in _OF_CHECKOUT and _is_checkout(p.parent) for p in (Path(path), *Path(path).parents))


def files_under(top: str, suffixes: tuple[str, ...], unsearched: list[str]) -> Iterator[str]:
    """The user's files, the nearest first. `unsearched` gains the folders that there were too many entries for."""
    folders, budget = deque([top]), MOST_ENTRIES
    while folders and budget > 0:
        folder = folders.popleft()
        try:
            with os.scandir(folder) as listing:
                entries = sorted(islice(listing, MOST_IN_FOLDER), key=lambda entry: entry.name)
        except OSError:
            unsearched.append(folder)
            continue
        budget -= len(entries) + 1
        if folder != top and (any(entry.name in _MARKS for entry in entries) or _is_checkout(Path(folder))):
            continue
        if len(entries) == MOST_IN_FOLDER:
            unsearched.append(folder)
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                if entry.name not in _SKIPPED and is_own(entry.path):
                    folders.append(entry.path)
            elif entry.name.endswith(suffixes) and entry.is_file():
                yield os.path.realpath(entry.path)
    unsearched += folders


@cache
def _is_checkout(folder: Path) -> bool:
    return os.path.exists(folder / "runner" / "store" / "run_dir.py")
