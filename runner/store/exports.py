"""Which step each of a run's exports is of, so that a resume can say which ones it leaves behind."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runner.store.run_dir import RunDir, timestamp

EXPORTS_FILE = "exports.jsonl"


class Export(NamedTuple):
    path: Path
    step: int | None  # None: from a release that did not note it
    best: bool


def note_export(run: RunDir, paths: Iterable[Path], step: int, best: bool) -> None:
    """Appending, unlike run.json, is safe while the run trains. A run that is only readable gets no note."""
    with suppress(OSError), (run.path / EXPORTS_FILE).open("a", encoding="utf-8") as file:
        for path in paths:
            place = path.relative_to(run.path) if path.is_relative_to(run.path) else path  # The run may move.
            entry = {"time": timestamp(), "path": str(place), "weights": "best" if best else "last", "step": step}
            file.write(json.dumps(entry) + "\n")


def exports_of(run: RunDir) -> list[Export]:
    """Those that still exist."""
    unnoted = [path for path in sorted(run.path.glob("export/[!.]*")) if path.suffix != ".json"]
    found = {path: Export(path, None, "best" in path.name) for path in unnoted}
    with suppress(OSError):
        for line in (run.path / EXPORTS_FILE).read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                path = Path(os.path.normpath(run.path / entry["path"]))
                found[path] = Export(path, entry["step"], entry["weights"] == "best")
    return [export for export in found.values() if os.path.exists(export.path)]


def described(exports: list[Export]) -> str:
    return ", ".join(f"{path}{'' if step is None else f' (step {step})'}" for path, step, _ in exports)
