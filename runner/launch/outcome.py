"""How a run ended, and recording a failure once however many ranks see it."""

from contextlib import suppress
from dataclasses import dataclass

from runner.errors import ConfigError, RunError
from runner.store.record import Status
from runner.store.run_dir import RunDir

EXIT_REPORTED = 97  # of a rank that has told its own story
EXIT_BYSTANDER = 98  # of a rank of an elastic run that has lost another, and has nothing to tell


@dataclass(frozen=True)
class Outcome:
    code: int  # the exit code
    crashed: bool = False  # on this rank alone, perhaps, so the others may be waiting for it
    message: str = ""  # of a refusal or a failure
    directory: str | None = None  # that the ranks agreed on
    cause: BaseException | None = None  # of a failure in this process


def first_to_fail(run: RunDir) -> bool:
    """True for one rank only. The others fail later, and because of it."""
    try:
        run.failure_mark.touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError:
        pass  # With a full disk or no directory, several reports are better than none.
    return True


def record_end(run: RunDir, status: Status, error: str | None) -> None:
    """The message has been shown, so a disk that is too full to record it must not hide it."""
    with suppress(RunError, ConfigError):
        run.end(status, error)
