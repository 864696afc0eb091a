"""Rank 0 owns the run directory: it locks it, and records there how the run starts."""

import logging
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Unpack

import hydra
import numpy
import torch

from runner.config.history import history_to_store, setup_of
from runner.config.paths import enclosing_sweep
from runner.config.secrets import masked_words
from runner.config.spec import RunSpec
from runner.errors import ConfigError
from runner.store.provenance.copies import Copy, digest, latest_copy, name_of, write_copy
from runner.store.provenance.importer import active_importer
from runner.store.provenance.snapshot import git, snapshot
from runner.store.provenance.usage import code_hash, named_in, used_files
from runner.store.record import Code, Machine, Resume, Shape
from runner.store.run_dir import (
    FORMAT,
    RunDir,
    await_unlocked,
    is_locked,
    lock_host,
    locked,
    refuse_occupied,
    timestamp,
)
from runner.store.sweep_record import StoredSweep
from runner.system.files import TEMPORARY, write_text
from runner.system.version import VERSION

log = logging.getLogger(__name__)


def await_release(run: RunDir, minutes: float) -> None:
    """Waits for the directory's lock, which the previous rank 0 may still hold from a node that was lost."""
    if is_locked(run.path):
        log.warning(f"Waiting for a process on {lock_host(run.path)} to release {run.path}.")
        await_unlocked(run.path, 0.9 * 60 * minutes)  # The other ranks time out after the full time.


@contextmanager
def claimed(run: RunDir, spec: RunSpec, resume: bool) -> Iterator[None]:
    """Hold the directory. A new run that is refused before its first step leaves nothing behind."""
    created = [path for path in (run.path, *run.path.parents) if not path.exists()]
    with locked(run.path):
        fresh = not (resume and run.exists())
        if fresh:
            refuse_occupied(run.path, "hydra.run.dir")
            for name, text in spec.stored_files().items():
                write_text(run.path / name, text)
            run.write(spec.new_record())
        if spec.in_sweep and (sweep := enclosing_sweep(run.path)):
            StoredSweep(sweep).mark_begun(run.path)
        for stale in (run.failure_mark, *run.path.glob(TEMPORARY), *run.checkpoints.glob(TEMPORARY)):
            stale.unlink(missing_ok=True)
        try:
            yield
        except ConfigError:
            if fresh and not spec.in_sweep and not run.metrics.exists():
                written = [run.path / name for name in (*spec.hydra_files, "run.json", "train.log", ".lock")]
                for path in written:
                    path.unlink(missing_ok=True)
                for directory in (*{path.parent for path in written} - {run.path}, *created):
                    with suppress(OSError):
                        directory.rmdir()
            raise


def record_start(run: RunDir, spec: RunSpec, devices: list[str], **facts: Unpack[Shape]) -> None:
    """Record what this process is about to run."""
    machine: Machine = {"versions": versions(), "git_commit": git_commit(spec.home), "devices": devices}
    overrides = masked_words(spec.resume_overrides, spec.secret_values())
    code, record, before = _keep_code(run, spec), run.read(), run.read()
    if is_first := "versions" not in record["provenance"]:
        record["code"] = code
    if overrides or not is_first:
        resume: Resume = {"time": timestamp(), "step": facts["step"], "overrides": overrides, **machine, "code": code}
        record["resumes"].append(resume)
    record["provenance"] = {**machine, **record["provenance"]}
    record |= {
        "config": spec.to_record()["config"],
        "links": spec.links,
        "secrets": spec.secrets,
        "choices": spec.choices,
    }
    record.pop("history", None)
    if history := history_to_store(before, facts["step"], then=setup_of({**record, **facts})):
        record["history"] = history
    run.write({**record, **facts, "format": FORMAT, "status": "running", "error": None, "ended": None})
    run.cleaned.unlink(missing_ok=True)


def _keep_code(run: RunDir, spec: RunSpec) -> Code:
    """Stores a copy of the code that this process runs, unless the run's latest copy is the same."""
    importer = active_importer()
    used = used_files(importer, [*named_in(spec.config), *spec.given_code.modules])
    files = {name_of(path, spec.home): digest(used[path].source) for path in sorted(used)}
    copy = latest_copy(run.path)
    if importer.copy:
        if copy is None or copy.manifest != importer.copy.manifest:
            copy = importer.copy.share(run.path)
    elif copy is None or not _holds(copy, files):
        copy = write_copy(run.path, snapshot(spec.home, used, spec.config_dirs, spec.secret_values()))
    whole = code_hash(used, spec.given_code.hash)
    return {"hash": whole, "files": files, "copy": copy.path.name, "git": copy.manifest["git"]}


def _holds(copy: Copy, files: dict[str, str]) -> bool:
    try:
        kept, left_out = copy.manifest["files"], copy.manifest["left_out"]
    except ConfigError:  # A damaged copy must not stop a run that does not need it.
        return False
    return all(kept.get(name) == files[name] or name in left_out for name in files)


def versions() -> dict[str, str]:
    modules = (torch, numpy, hydra)
    return {"python": platform.python_version(), "runner": VERSION} | {m.__name__: str(m.__version__) for m in modules}


def git_commit(directory: str = ".") -> str | None:
    """The commit of the working directory, if it is in a repository."""
    return (git(directory, "rev-parse", "HEAD") or "").strip() or None


def set_aside(damaged: list[Path]) -> None:
    """Keep damaged checkpoints under another name, where they do not count as the newest."""
    for path in damaged:
        os.replace(path, path.with_name(path.name + ".damaged"))
