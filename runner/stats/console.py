"""The console and train.log: plain lines in a pipe, a progress bar in a terminal."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from runner.config.verbose import is_named, is_verbose, levels
from runner.system.files import write_error
from runner.system.streams import discard
from runner.system.terminal import console, printable, table

# The lines that a terminal's progress bar stands in for.
rows_log = logging.getLogger("runner.rows")
_CHATTY = ("httpx", "httpx2", "timm", "alembic", "onnxscript", "onnx_ir")


class Log(logging.Handler):
    """Takes the records of our loggers and the user's. Lines are held back from the file until `open`."""

    def __init__(self, to_stderr: bool, quiet: bool) -> None:
        super().__init__()
        self.addFilter(lambda record: record.levelno >= logging.INFO or is_verbose(record.name))
        self.to_stderr, self.quiet = to_stderr, quiet
        self.has_bar = sys.stdout.isatty()
        self.held: list[str] = []
        self.file: TextIO | None = None

    def open(self, path: Path) -> None:
        if self.file is None:
            self.file = path.open("a", encoding="utf-8", buffering=1)
            self.file.writelines(self.held)

    def open_if_possible(self, path: Path) -> None:
        """For the report of a failure, whose cause may be a full disk."""
        with suppress(OSError):
            self.open(path)

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        line = printable(level + self.format(record)) + "\n"
        if not (self.quiet or (self.has_bar and record.name == rows_log.name)):
            show(line, sys.stderr if level or self.to_stderr else sys.stdout)
        if self.file is None:
            self.held += [] if self.quiet else [line]
            return
        try:
            self.file.write(line)
        except OSError as error:
            if record.name == rows_log.name:  # Any other line may be the report of this very failure.
                raise write_error(Path(self.file.name), error) from error


def show(line: str, stream: TextIO) -> None:
    try:
        stream.write(line)
        stream.flush()
    except OSError:  # A reader that has gone (`| head`, or `| tee` after Ctrl-C) must not cost the run.
        discard(stream.fileno())


@contextmanager
def logging_to_console(to_stderr: bool = False, quiet: bool = False) -> Iterator[Log]:
    root, handler = logging.getLogger(), Log(to_stderr, quiet)
    before = root.handlers
    root.handlers = [h for h in before if not (isinstance(h, Log) or type(h) is logging.StreamHandler)] + [handler]
    wanted = {"": logging.INFO} | dict.fromkeys(_CHATTY, logging.WARNING)
    try:
        with levels({name: level for name, level in wanted.items() if not is_named(name)}):
            yield handler
    finally:
        root.handlers = before + [h for h in root.handlers if h not in before and h is not handler]
        if handler.file:
            with suppress(OSError):
                handler.file.close()


class ProgressBar:
    def __init__(self, start: int, total: int) -> None:
        self.values: dict[str, Any] = {}
        self.drawn = 0.0
        self.progress = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=console(),
            auto_refresh=False,
        )
        self.task = self.progress.add_task("", total=total, completed=start)
        self.step = start
        self.progress.start()

    def advance(self, step: int) -> None:
        self.step = step
        if time.monotonic() - self.drawn > 0.2:
            self._draw()

    def close(self) -> None:
        self._draw()
        self.progress.stop()
        if rows := final_rows(self.values):
            self.progress.console.print(table([f"after {self.step} steps", "value"], rows))

    def _draw(self) -> None:
        self.drawn = time.monotonic()
        text = printable(bar_text(self.values))
        self.progress.update(self.task, completed=self.step, description=text, refresh=True)


def bar_text(values: dict[str, Any]) -> str:
    names = ["loss", *[name for name in values if name.startswith("val/")][:1]]
    parts = [f"{name} {values[name]:.4g}" for name in names if values.get(name) is not None]
    return "  ".join([*parts, f"eta {values.get('eta', '?')}"])


def final_rows(values: dict[str, Any]) -> list[tuple[str, Any]]:
    left_out = ("iter", "eta", "mb_qsize", "lr", "run_seconds")
    return [(name, value) for name, value in sorted(values.items()) if name not in left_out]
