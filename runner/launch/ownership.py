"""The leader's hold on the run directory: claiming it, recording the start, and giving it up."""

import os
import platform
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Unpack

import hydra
import numpy
import torch

import runner
from runner.config.spec import RunSpec
from runner.errors import ConfigError
from runner.files import TEMPORARY, write_text
from runner.record import Machine, RunRecord, Shape
from runner.recorder import Recorder
from runner.run_dir import RunDir, locked, refuse_occupied


@contextmanager
def claimed(run: RunDir, spec: RunSpec, resume: bool) -> Iterator[None]:
    """Hold the directory. A new run that is refused before its first step leaves nothing behind."""
    created = [path for path in (run.path, *run.path.parents) if not path.exists()]
    with locked(run.path):
        fresh = not (resume and run.exists())
        if fresh:
            refuse_occupied(run.path, "hydra.run.dir")
            for name, text in spec.hydra_files.items():
                write_text(run.path / name, text)
            Recorder(run).created(spec.new_record())
        for stale in (run.failure_mark, *run.path.glob(TEMPORARY), *run.checkpoints.glob(TEMPORARY)):
            stale.unlink(missing_ok=True)
        try:
            yield
        except ConfigError:
            if fresh and not spec.in_sweep and not run.metrics.exists():
                written = [run.path / name for name in (*spec.hydra_files, "run.json", ".lock")]
                for path in written:
                    path.unlink(missing_ok=True)
                for directory in (*{path.parent for path in written} - {run.path}, *created):
                    with suppress(OSError):
                        directory.rmdir()
            raise


def record_start(run: RunDir, spec: RunSpec, devices: list[str], **facts: Unpack[Shape]) -> None:
    """Record what this process is about to run."""
    machine: Machine = {"versions": versions(), "git_commit": git_commit(spec.home), "devices": devices}
    settings: RunRecord = {"config": spec.config, "links": spec.links, "choices": spec.choices}
    Recorder(run).started(settings, facts, machine, spec.resume_overrides)


def versions() -> dict[str, str]:
    modules = (runner, torch, numpy, hydra)
    return {"python": platform.python_version()} | {m.__name__: str(m.__version__) for m in modules}


def git_commit(directory: str = ".") -> str | None:
    """The commit of the working directory, if it is in a repository."""
    try:
        result = subprocess.run(
            ["git", "-C", directory, "rev-parse", "HEAD"], capture_output=True, text=True, timeout=10
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.strip() if result.returncode == 0 else None


def set_aside(damaged: list[Path]) -> None:
    """Keep damaged checkpoints under another name, where they do not count as the newest."""
    for path in damaged:
        os.replace(path, path.with_name(path.name + ".damaged"))
