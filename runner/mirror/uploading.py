"""Keeping a mirror up with its directory, for as long as the run or the sweep goes on."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runner.errors import ConfigError, brief
from runner.mirror.note import Note
from runner.mirror.remote import Remote, Taken, is_inside, owns
from runner.mirror.snapshot import version
from runner.store.run_dir import RunDir, is_locked, resume_command
from runner.store.sweep_record import StoredSweep

log = logging.getLogger(__name__)
_LOOK = 0.25  # seconds between looks at the directory
_LONGEST_PAUSE = 30  # seconds between tries in an outage
_LAST_TRIES = 3


class Uploader:
    def __init__(self, directory: Path, url: str, sweep: Path | None) -> None:
        """`sweep` is the one that `directory` is a job of."""
        self.directory, self.url, self.sweep = directory, url, sweep
        self.remote, self.uploaded = Remote(url), version(directory)

    def begin(self) -> None:
        """Raise if the mirror cannot be written."""
        if is_sweep := StoredSweep(self.directory).exists():
            self._refuse_old_download()
        self.remote.claim(self.directory)
        if is_sweep:
            self._update_jobs(only_new=True)  # A sweep of branches has checkpoints before any job starts.
            self.remote.update(self.directory)

    def follow(self, ends_within: Callable[[float], bool]) -> None:
        """Upload after each change, until it is time to end. A run that is refused changes nothing."""
        pause, is_out = _LOOK, False
        while not ends_within(pause):
            if (now := version(self.directory)) == self.uploaded:
                continue
            if reason := self._failure(lambda: self.remote.update(self.directory, self._may_replace())):
                if not is_out:
                    log.warning(f"checkpoint.mirror: cannot write to {self.url} ({reason}). It will catch up later.")
                pause, is_out = min(2 * pause, _LONGEST_PAUSE), True
                continue
            if is_out:
                log.info(f"checkpoint.mirror: {self.url} has caught up.")
            self.uploaded, pause, is_out = now, _LOOK, False

    def finish(self) -> None:
        def upload() -> None:
            self.remote.update(self.directory, self._may_replace(), settle=True)
            self._update_jobs(only_new=False)  # The sweep itself marks jobs as pruned, or as killed.

        for tried in range(_LAST_TRIES):
            time.sleep(tried)
            if not (reason := self._failure(upload)):
                log.info(f"checkpoint.mirror: {self.url} is up to date.")
                return
        log.warning(
            f"checkpoint.mirror: the last upload to {self.url} failed ({reason}), so keep {self.directory}. "
            f"A resume uploads the rest, also of a finished run: {resume_command(self.directory)}"
        )

    def _failure(self, upload: Callable[[], object]) -> str | None:
        try:
            upload()
        except Taken:
            raise
        except Exception as error:  # Each storage's library has errors of its own.
            with suppress(Exception):  # Some hold one connection, and do not open it again.
                self.remote.fs.clear_instance_cache()
                self.remote.fs = Remote(self.url).fs
            return brief(error)
        return None

    def _may_replace(self) -> bool:
        """A search that resumes from its mirror draws again a trial which sweep.json there did not list yet."""
        if not self.sweep or Note.read(self.directory).tokens or not (note := Note.read(self.sweep)).url:
            return False
        return self.url.startswith(f"{note.url}/") and owns(note, Remote(note.url).read())

    def _refuse_old_download(self) -> None:
        """A sweep's own files stay the same while its jobs go on, so they do not show that a copy is behind."""
        record = self.remote.read()
        if record and record["token"] not in Note.read(self.directory).tokens:
            for name in jobs_of(self.directory):
                job = Remote(f"{self.url}/{name}").read()
                if job and job["files"] and not owns(Note.read(self.directory / name), job):
                    raise self.remote.taken()

    def _update_jobs(self, only_new: bool) -> None:
        for name in jobs_of(self.directory):
            job, remote = self.directory / name, Remote(f"{self.url}/{name}")
            if not RunDir(job).exists() or is_locked(job) or (only_new and Note.read(job).tokens):
                continue
            try:
                if not remote.is_current(job):
                    remote.update(job, settle=True)
            except Taken as error:
                log.warning(f"checkpoint.mirror: {error}")


def jobs_of(directory: Path) -> list[str]:
    """The jobs' relative directories, if `directory` is a sweep's."""
    names = sweep.read()["jobs"] if (sweep := StoredSweep(directory)).exists() else []
    if not all(map(is_inside, names)):
        raise ConfigError("The sweep has jobs outside its directory. Leave the .. out of hydra.sweep.subdir.")
    return names
