"""Downloading a run or a sweep from its mirror, or only weights."""

import logging
import posixpath
import shutil
from collections.abc import Collection
from pathlib import Path

from runner.errors import ConfigError, listed
from runner.mirror.note import RECORD, Note
from runner.mirror.remote import Record, Remote, download_token, each, owns
from runner.mirror.snapshot import SHARDS, named_shards
from runner.mirror.uploading import jobs_of
from runner.store.run_dir import SWEEP_FILE, RunDir, refuse_occupied
from runner.system.files import atomic

log = logging.getLogger(__name__)
_LAST = {"run.json", SWEEP_FILE}  # With one of these, a directory counts as whole.
_PLANS = ".sweep-unfinished"


def fetch(url: str, directory: Path) -> None:
    """A download that was cut off goes on. The directory that last wrote to the mirror is left as it is."""
    remote = Remote(url)
    record, note = _record(remote), Note.read(directory)
    is_whole = any((directory / name).exists() for name in _LAST)
    if is_whole and owns(note, record):
        return
    if note.url != url:
        refuse_occupied(directory, "hydra.run.dir")
    elif is_whole:
        raise ConfigError(f"hydra.run.dir: {url} has changed since {directory} was a copy of it. Name a new directory.")
    Note(url=url, tokens=[download_token(record)]).write(directory)
    _download(remote, record, directory, record["files"].keys() - _LAST)
    if SWEEP_FILE in record["files"]:
        _download(remote, record, directory / _PLANS, [SWEEP_FILE])
        for name in jobs_of(directory / _PLANS):
            if (job := Remote(f"{url}/{name}").read()) and job["files"]:
                fetch(f"{url}/{name}", directory / name)
        shutil.rmtree(directory / _PLANS)
    _download(remote, record, directory, record["files"].keys() & _LAST)


def fetch_weights(url: str, cache: Path) -> Path:
    """`url` is that of a run's mirror, of a checkpoint in one, or of any file. What `cache` has already is kept."""
    folder, name = posixpath.split(url)
    if folder.endswith("/checkpoints") and (record := (run := Remote(posixpath.dirname(folder))).read()):
        if (name := f"checkpoints/{name}") not in record["files"]:
            kept = listed(posixpath.basename(other) for other in record["files"] if other.endswith(".pt"))
            raise ConfigError(f"{url} does not exist. The run has: {kept or 'none'}.")
        _download(run, record, cache, [name])
        with (cache / name).open("rb") as file:
            shards = named_shards([other for other in record["files"] if other.startswith(SHARDS)], [file])
        _download(run, record, cache, shards)
        return cache / name
    remote = Remote(url)
    if remote.fs.isfile(remote.root):
        file_path = cache / remote.fs.ukey(remote.root).replace("/", "_") / name
        if not file_path.exists():
            with atomic(file_path) as temporary:
                remote.fs.get_file(remote.root, str(temporary))
        return file_path
    record = _record(remote)
    if SWEEP_FILE in record["files"]:
        raise ConfigError(f"{url} is a sweep. Name one of its jobs, such as {url}/0.")
    _download(remote, record, cache, ["run.json"])
    wanted = "model.safetensors" if RunDir(cache).status() == "finished" else "checkpoints/"
    names = [name for name in record["files"] if name.startswith(wanted)]
    for stale in {*cache.glob("checkpoints/*.pt")} - {cache / name for name in names}:
        stale.unlink()
    _download(remote, record, cache, names)
    return cache


def _record(remote: Remote) -> Record:
    if not ((record := remote.read()) and record["files"]):
        raise ConfigError(f"{remote.url} holds no run: no {RECORD} there names any file. Check the URL.")
    return record


def _download(remote: Remote, record: Record, directory: Path, names: Collection[str]) -> None:
    whole = each(lambda name: remote.download(record["files"][name], directory / name), names)
    if not (bad := [name for name, is_whole in zip(names, whole, strict=True) if not is_whole]):
        return
    message = f"{remote.url} lacks these files, or they are damaged: {listed(bad)}."
    has_changed = remote.read() != record
    if has_changed or not all(name.startswith("checkpoints/") for name in bad):
        for name in bad:
            (directory / name).unlink(missing_ok=True)
        raise ConfigError(f"A run still writes to {remote.url}. Stop it, or try again." if has_changed else message)
    log.warning(message)  # A resume passes over such a checkpoint.
