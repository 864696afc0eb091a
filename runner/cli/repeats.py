"""For the commands that take a sweep in place of several runs."""

import sys
from pathlib import Path

from runner.config.spec import CodeChoice
from runner.report.best import best_setting, is_sweep
from runner.store.provenance.copies import latest_copy
from runner.store.run_dir import RunDir
from runner.system.terminal import printable


def runs_named(directory: str, code: CodeChoice | None) -> list[tuple[str, CodeChoice | None]]:
    """A run, or the finished repeats of a sweep's best setting. Each comes with the code to use for it."""
    if not is_sweep(directory):
        RunDir(directory).read()  # A wrong path need not wait for torch.
        return [(directory, code)]
    from runner.stats.console import logging_to_console

    with logging_to_console(to_stderr=True):
        setting = best_setting(directory)
    paths = [run.path for run in setting.counted]
    lines = [f"Using {'the mean of ' if len(paths) > 1 else ''}{', '.join(paths)}."]
    lines += [f"{run.path} is left out: it is {run.status}, with no final score." for run in setting.unranked]
    print(printable("\n".join(lines)), file=sys.stderr)
    return [(path, code_for_job(path, code)) for path in paths]


def code_for_job(path: str, code: CodeChoice | None) -> CodeChoice | None:
    return code or ("stored" if latest_copy(Path(path)) else None)
