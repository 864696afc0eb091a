"""The one copy of the code that all jobs of a sweep run."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path

from runner.config.spec import CodeChoice, RunSpec
from runner.errors import ConfigError, listed
from runner.store.provenance.copies import Copy, changed_files, latest_copy, write_copy
from runner.store.provenance.importer import Importer
from runner.store.provenance.snapshot import snapshot
from runner.store.provenance.usage import named_in, used_files
from runner.sweep.directory import SweepDir, continued, thaw

log = logging.getLogger(__name__)


def todays_code(jobs: list[RunSpec]) -> Callable[[Path], object]:
    """Read the user's code, and return a function that stores it later, so that a refused sweep leaves nothing."""
    home, path = jobs[0].home, list(sys.path)
    sys.path[:0] = [home]
    try:
        used = used_files(Importer(home), {name for job in jobs for name in named_in(job.config)})
    finally:
        sys.path[:] = path
    files = snapshot(home, used, jobs[0].config_dirs, {value for job in jobs for value in job.secret_values()})
    return lambda directory: write_copy(directory, files)


def prepare_resume(sweep: SweepDir, unfinished: list[RunSpec], code: CodeChoice | None) -> None:
    """Before a resume starts jobs: check their secrets, name what has changed, and take today's code if asked."""
    jobs = [continued(job) for job in unfinished]
    if sweep.has_trials_left():
        jobs += [thaw(base, sweep.path / "0") for base in sweep.read()["search"]["bases"].values()]
    if not jobs:
        return
    for job in jobs:
        job.require_secrets()
    copy = latest_copy(sweep.path)
    changed = listed(changed_files(copy.manifest["files"], jobs[0].home)) if copy else ""
    if code == "current":
        todays_code(jobs)(sweep.path)
        if changed:
            log.warning(
                f"The code has changed: {changed}. The remaining jobs run your current code, which the finished ones "
                "did not."
            )
    elif copy is None:
        if code == "stored":
            raise ConfigError(f"--stored-code: {sweep.path} has no copy of its code. Leave the flag out.")
        log.warning("This sweep has no copy of its code, so its jobs run your current code.")
    else:
        _warn_of_later_copy(copy)
        if changed:
            log.warning(
                f"The code has changed: {changed}. Jobs run the sweep's own copy; --current-code uses your current "
                "code."
            )


def _warn_of_later_copy(copy: Copy) -> None:
    first, files = Copy(copy.path.with_name("code")), copy.manifest["files"]
    before = first.manifest["files"] if first.path.exists() else {}
    if changed := listed(name for name, digest in before.items() if files.get(name, digest) != digest):
        log.warning(
            f"Jobs run {copy.path}, which a resume with --current-code stored. It differs from the sweep's first code "
            f"in {changed}. To return to the first, delete the sweep's code.N folders."
        )
