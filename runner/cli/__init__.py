"""The command line. Each command has a module, which imports what it needs when it is called."""

import gc
import io
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from runner.errors import ConfigError, RunError, suggestion
from runner.system.processes import allow_fork
from runner.system.streams import discard, outlasting_reader
from runner.system.terminal import printable

COMMANDS = {  # each with the name of its module
    "init": "init",
    "plan": "plan",
    "check": "check",
    "find-lr": "find_lr",
    "resume": "resume",
    "branch": "branch",
    "replay": "replay",
    "diff": "diff",
    "verify": "verify",
    "status": "status",
    "eval": "evaluate",
    "predict": "predict",
    "export": "export",
    "average": "average",
    "tag": "tag",
    "compare": "compare",
    "report": "report",
    "clean": "clean",
    "cache": "cache",
    "help": "help",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        return import_module(f"runner.cli.{_take_command(arguments)}").main(arguments)
    except (ConfigError, RunError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        discard(sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def entry() -> None:
    """`main`, for a process that exists only to run it."""
    allow_fork()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the terminal cannot show must not end a run.
    # Importing torch makes half a million lasting objects. Scanning them again and again, and once more on the
    # way out, would take a good part of a short run.
    gc.set_threshold(50_000)
    with outlasting_reader(pipes=False):
        code = main()
    gc.freeze()
    sys.exit(code)


def _take_command(arguments: list[str]) -> str:
    """Take the command's name out of `arguments`, and return its module's. Hydra's flags may stand before it."""
    position = 0
    while arguments[position:] and arguments[position].startswith(("--config-", "-cd", "-cp", "-cn")):
        position += 1 if "=" in arguments[position] else 2
    word = arguments[position] if arguments[position:] else ""
    if word in COMMANDS:
        return COMMANDS[arguments.pop(position)]
    if word[:1].isalpha() and word.replace("-", "").isalpha():
        raise ConfigError(f'"{word}" is neither a command nor a key=value. {suggestion(word, COMMANDS)}')
    return "train"
