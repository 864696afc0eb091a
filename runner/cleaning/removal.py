"""Choosing the files of one run that can go, and removing them."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from runner.checkpoint.best_files import file_of
from runner.checkpoint.files import read_checkpoint, step_of, write_checkpoint
from runner.checkpoint.saving import ATTRIBUTES
from runner.checkpoint.shards.folders import SHARDS, storable, unnamed, with_shards
from runner.cleaning.needs import Needs
from runner.config.python_objects import GIVEN
from runner.errors import ConfigError
from runner.store.run_dir import RunDir, is_locked, locked
from runner.tensors.copies import ON_HOST


@dataclass
class Cleaning:
    checkpoints: int = 0
    freed: int = 0  # bytes
    remarks: list[str] = field(default_factory=list)


class Cleaner:
    def __init__(self, needs: Needs, removes: bool) -> None:
        self.needs, self.removes = needs, removes
        self._links: dict[tuple[int, int], int] = {}  # how many names each file would still have

    def clean(self, run: RunDir) -> Cleaning:
        if is_locked(run.path):
            return Cleaning(remarks=["left alone: it is running"])
        if reason := self._obstacle(run):
            return Cleaning(remarks=[f"left alone: {reason}"])
        if not self.removes:
            return self._clean(run)
        with locked(run.path):
            if reason := self._obstacle(run):  # A resume may have come and gone meanwhile.
                return Cleaning(remarks=[f"left alone: {reason}"])
            return self._clean(run)

    def _obstacle(self, run: RunDir) -> str | None:
        if (status := run.status()) not in ("finished", "pruned"):
            return "it has not finished"
        if run.checkpoints.is_symlink() or (run.checkpoints / SHARDS).is_symlink():
            return "its checkpoints are behind a symbolic link"
        if status == "finished":
            try:
                with safe_open(run.weights, "pt"):
                    pass
            except (OSError, SafetensorError):
                return f"{run.weights.name} is missing or damaged"
        return self.needs.held_by_sweep(run)

    def _choose(self, run: RunDir, remarks: list[str]) -> list[Path]:
        record, chosen = run.read(), []
        best = file_of(run, named["step"]) if (named := record.get("best")) else None
        for path in sorted(run.checkpoints.glob("*.pt")):
            if path == best or not (match := re.fullmatch(r"(?:best|.*_iter)_(\d+)\.pt", path.name)):
                continue
            step = int(match[1])
            if path.is_symlink():
                remarks.append(f"keeps {path.name}, a symbolic link")
            elif user := self.needs.user_of(run, path, step):
                remarks.append(f"keeps {path.name} for {user}")
            elif step == 0 and GIVEN in record["config"]["model"]:
                remarks.append(f"keeps {path.name}, the first weights of a model from Python")
            elif step_of(path) != step:
                remarks.append(f"keeps {path.name}, which does not open as a checkpoint")
            else:
                chosen.append(path)
        return chosen

    def _clean(self, run: RunDir) -> Cleaning:
        result = Cleaning(remarks=["cleaned before"] * run.cleaned.exists())
        files = self._choose(run, result.remarks)
        result.checkpoints = len(files)
        folders = [folder for folder in unnamed(run.checkpoints, without=files) if not folder.is_symlink()]
        if files and not run.cleaned.exists():  # First, so that a kill at any moment loses nothing that should stay.
            result.freed -= self._keep_remains(run)
        for path in (*files, *(file for folder in folders for file in folder.iterdir())):
            result.freed += self._remove(path)
        for folder in folders if self.removes else ():
            folder.rmdir()
        return result

    def _keep_remains(self, run: RunDir) -> int:
        """Write what `eval` and a repair read of the last checkpoint, and return its size."""
        record = run.read()
        step, is_pruned = record["step"], record["status"] == "pruned"
        last = [path for own, path in run.checkpoint_files() if own == step]
        in_best = step_of(run.best) == step
        source = next(iter([*last, *[run.best] * in_best]), None)
        if is_pruned and not source:
            raise ConfigError(f"It has no checkpoint of its last step, {step}.")
        content = self._read(source) if source else {"state": {}, "model": {}}
        with_weights = is_pruned and not in_best  # A pruned run has no model.safetensors.
        parts = ("task", ATTRIBUTES, "run", *["ema"] * with_weights)
        remains = {name: content[name] for name in (ON_HOST, *["base"] * with_weights) if name in content} | {
            "format": record["format"],
            "step": step,
            "record": run.record_file.read_text(encoding="utf-8"),
            "has_weights": with_weights,
            "model": content["model"] if with_weights else {},
            "state": {name: part for name, part in content["state"].items() if name in parts},
        }
        if self.removes:
            write_checkpoint(run.cleaned, remains)
            return run.cleaned.stat().st_size
        torch.save(storable(remains), counter := _Counter())  # type: ignore[arg-type]
        return counter.size

    def _read(self, path: Path) -> Mapping[str, dict[str, object]]:
        if self.removes or step_of(path) is None:  # This says what is wrong with it.
            return read_checkpoint(path)
        # A listing need not read every byte to verify the checksums.
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return with_shards(path, content, slice(0)) if "shards" in content else content

    def _remove(self, path: Path) -> int:
        """The bytes that this frees. A file with hard links frees them with its last name."""
        status = path.lstat()
        file = status.st_dev, status.st_ino
        if self.removes:
            path.unlink()
            return status.st_size * (status.st_nlink == 1)
        self._links[file] = self._links.get(file, status.st_nlink) - 1
        return status.st_size * (not self._links[file])


class _Counter(io.RawIOBase):
    size = 0

    def write(self, content: memoryview) -> int:  # type: ignore[override]
        self.size += len(content)
        return len(content)
