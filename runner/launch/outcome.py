"""How a run ended, and recording a failure once however many ranks see it."""

from contextlib import suppress
from dataclasses import dataclass

from runner.errors import ConfigError, RunError
from runner.store.record import Status
from runner.store.run_dir import RunDir

EXIT_REPORTED = 97  # the exit code of a rank that has reported its own failure
EXIT_BYSTANDER = 98  # that of a rank of an elastic run which failed only because it lost another rank


@dataclass(frozen=True)
class Outcome:
    code: int  # the exit code
    crashed: bool = False  # perhaps on this rank alone, so the others may still be waiting for it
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
    """Records the end in run.json if it can. An error from a full disk must not hide the original one."""
    with suppress(RunError, ConfigError):
        run.end(status, error)
