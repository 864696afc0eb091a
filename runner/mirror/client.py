"""What runs, sweeps and commands call. Each of these starts a `worker`, and logs what it says."""

import hashlib
import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from runner.config.paths import empty_folders_removed, enclosing_sweep, innermost_existing
from runner.config.spec import CodeChoice, RunSpec
from runner.config.tree import override_key, select
from runner.errors import ConfigError, listed
from runner.mirror.note import NOTE, RECORD, Note
from runner.store.provenance.copies import last_code, path_of
from runner.store.run_dir import RunDir
from runner.store.sweep_record import StoredSweep
from runner.system.files import refuse_url
from runner.system.processes import describe_exit, stop_signals_held
from runner.system.urls import is_url, refuse_credentials

log = logging.getLogger(__name__)
KEY = "checkpoint.mirror"
_DIRECTORY_KEYS = ("hydra.run.dir", "hydra.sweep.dir")


def run_mirrored(spec: RunSpec, is_new: bool = False, check: bool = True) -> AbstractContextManager[None]:
    """Inside, the run's mirror follows it. `check`: refuse one that cannot be written now."""
    directory = Path(spec.directory)
    if is_new:  # `rm DIR/*` leaves the note of an earlier run.
        (directory / NOTE).unlink(missing_ok=True)
    if not (key := spec.settings.checkpoint.mirror):
        return nullcontext()
    refuse_typed_secrets(spec)
    sweep = enclosing_sweep(directory)
    note = Note.read(sweep or directory)
    url = note.url if note.key == key else _absolute(key, spec.home)
    if url and sweep:
        url = f"{url}/{directory.relative_to(sweep)}"
    return _mirrored(directory, key, url, spec.env, sweep, check)


def sweep_mirrored(directory: Path, key: str | None, env: Mapping[str, str]) -> AbstractContextManager[None]:
    """The same for a new sweep's own files. Each job mirrors itself, since it may run on another machine."""
    refuse_credentials(KEY, key)
    (directory / NOTE).unlink(missing_ok=True)
    return _mirrored(directory, key, key and _absolute(key), env)


def resumed_sweep_mirrored(directory: Path, overrides: list[str], writes: bool) -> AbstractContextManager[None]:
    """`overrides` may give the mirror another URL, or none. Unless it `writes`, the mirror stays another copy's."""
    if not ((note := Note.read(directory)).url or overrides):
        return nullcontext()
    plan = _first_plan(directory)
    for value in (override.partition("=")[2].strip("'\"") for override in overrides):
        if not (key := note.key or select(plan.config, KEY, None) if plan else None):
            raise ConfigError(f"{KEY}: the sweep began without a mirror. Give it to each job's directory in a resume.")
        refuse_credentials(KEY, value)
        note = replace(note, key=key, url=None if value == "null" else _absolute(value))
        note.write(directory)
    return _mirrored(directory, note.key, note.url if writes else None, plan.env if plan else {})


def refuse_typed_secrets(spec: RunSpec) -> None:
    if spec.settings.checkpoint.mirror and (typed := spec.typed_secrets()):
        raise ConfigError(
            f"{KEY} would upload the secret in {listed(typed)} with the config. Put it in an environment variable, "
            "and write ${oc.env:NAME} in its place."
        )


def is_mirror(source: str | os.PathLike[str]) -> bool:
    return is_url(source) or Path(source, RECORD).exists()


def fetch(source: str, overrides: list[str]) -> tuple[Path, list[str]]:
    """Download a run or a sweep into the directory that `overrides` name. Return that, and the other overrides."""
    refuse_credentials("resume", source)
    named = [override.partition("=")[2] for override in overrides if override_key(override) in _DIRECTORY_KEYS]
    if not named or not named[-1]:
        raise ConfigError(f"{source} is a mirror. Add hydra.run.dir=DIR, a local directory to continue in.")
    refuse_url("hydra.run.dir", named[-1], "Give a directory on this machine to continue in.")
    url, directory = _absolute(source), Path(named[-1]).expanduser().absolute()
    _refuse_nested(directory, url)
    with empty_folders_removed(directory, innermost_existing(directory)):
        _download("run", url, directory)
    run = RunDir(directory)
    spec = RunSpec.from_record(str(directory), run.read()) if run.exists() else _first_plan(directory)
    # From here on it writes to where it came from, which may be a copy of the mirror, or one job of a sweep's.
    replace(Note.read(directory), key=select(spec.config, KEY, None) if spec else None, url=url).write(directory)
    return directory, [override for override in overrides if override_key(override) not in _DIRECTORY_KEYS]


def code_at_hand(run: RunDir) -> CodeChoice | None:
    """On a machine that lacks the project's files, a fetched run uses its own copy of them."""
    if not Note.read(run.path).is_download:
        return None
    record = run.read()
    code, home = last_code(record), RunSpec.from_record(str(run.path), record).home
    return "stored" if code and not all(os.path.exists(path_of(name, home)) for name in code["files"]) else None


def fetch_weights(url: str, cache: Path) -> Path:
    url = _absolute(url)
    return Path(_download("weights", url, cache / hashlib.sha256(url.encode()).hexdigest()[:16]))


def _first_plan(directory: Path) -> RunSpec | None:
    sweep = StoredSweep(directory)
    record = sweep.read()
    plans = [sweep.plan(0)] if record["jobs"] else record["search"]["bases"].values() if "search" in record else []
    return next((RunSpec.from_record(str(directory), plan) for plan in plans), None)


def _absolute(place: str, home: str = ".") -> str:
    if is_url(place) and not place.startswith("file://"):
        return place.rstrip("/")
    refuse_url(KEY, place.removeprefix("file://"), "A URL has two slashes after its colon.")
    return os.path.abspath(os.path.join(home, os.path.expanduser(place.removeprefix("file://"))))


def _refuse_nested(directory: Path, url: str) -> None:
    here, there = directory.resolve(), Path(url).resolve()
    if not is_url(url) and (there.is_relative_to(here) or here.is_relative_to(there)):
        raise ConfigError(f"{KEY}: one of {url} and {directory} is inside the other. Choose places that are apart.")


@contextmanager
def _mirrored(
    directory: Path,
    key: str | None,
    url: str | None,
    env: Mapping[str, str],
    sweep: Path | None = None,
    check: bool = True,
) -> Iterator[None]:
    if not url:
        yield
        return
    _refuse_nested(directory, url)
    before = Note.read(directory)
    replace(before, key=key, url=url).write(directory)
    with stop_signals_held():
        worker = _Worker("keep", url, str(directory), str(sweep or ""), "check" * check, env=env)
    listener = threading.Thread(target=worker.answer, args=(True,), daemon=True)
    is_refused = False
    try:
        try:
            worker.answer()
        except ConfigError as error:
            raise ConfigError(f"{KEY}: {error}\n{KEY}=null goes without a mirror.") from None
        listener.start()
        yield
    except ConfigError:
        is_refused = True
        raise
    finally:
        with worker:
            if listener.is_alive() and not is_refused:
                worker.ask_to_finish()
                listener.join(2)
                if listener.is_alive():
                    log.info(f"Waiting for the last upload to {url}")
                    listener.join()
        if is_refused and before.key:
            replace(Note.read(directory), key=before.key, url=before.url).write(directory)
        elif is_refused and not (directory / "metrics.jsonl").exists() and not StoredSweep(directory).exists():
            (directory / NOTE).unlink(missing_ok=True)


def _download(work: str, url: str, directory: Path) -> str:
    log.info(f"Downloading {url}")
    with _Worker(work, url, str(directory), env={}) as worker:
        try:
            return worker.answer()
        except ConfigError:
            if os.path.isdir(directory) and os.listdir(directory) == [f"{NOTE}.lock"]:
                (directory / f"{NOTE}.lock").unlink(missing_ok=True)
            raise


class _Worker:
    def __init__(self, *arguments: str, env: Mapping[str, str]) -> None:
        path = os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[2])])
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "runner.mirror.worker", str(os.getpid()), *arguments],
            env={**os.environ, **env, "PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,  # A buffer has a lock, which a fork would inherit while the listener holds it.
        )
        self._is_ended = False

    def __enter__(self) -> "_Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._is_ended = True
        self.process.kill()
        self.process.wait()

    def answer(self, to_the_end: bool = False) -> str:
        """Log its messages until it has an answer, or else `to_the_end` of the process."""
        assert self.process.stdout
        for line in self.process.stdout:
            kind, text = json.loads(line) if line.startswith(b'["') else ("DEBUG", repr(line))
            if kind == "done":
                return text
            if kind == "refused" and not to_the_end:
                raise ConfigError(text)
            log.log(logging.getLevelNamesMapping().get(kind, logging.WARNING), text)
        if not to_the_end:
            raise ConfigError(f"The process for transfers {describe_exit(self.process.wait())}. Try again.")
        if (code := self.process.wait()) and not self._is_ended:
            log.warning(f"{KEY}: the uploading process {describe_exit(code)}. The next resume uploads the rest.")
        return ""

    def ask_to_finish(self) -> None:
        """Closing the pipe would not do, because forks hold it open too."""
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")
