"""Errors that are shown as a message, without a traceback."""

import re
import sysconfig
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any

# The lower bounds of pyproject.toml, which pip does not apply to a package that is installed separately.
OLDEST = {"torch": "2.11", "transformers": "5.10.1", "peft": "0.19.0"}


class ConfigError(Exception):
    """Bad config or input. Before the first step it ends the command with exit code 2."""


class ComponentError(ConfigError):
    """A user's own component refused its arguments. In a sweep this fails that job alone."""


class DataChanged(ConfigError):
    """The data is not what a stored run began with."""


class RunError(Exception):
    """A run cannot go on, for a reason that the message gives in full."""


class Diverged(RunError):
    """The loss or the weights are no longer finite."""


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence with the valid name nearest to `name`, or with the valid names if none is near."""
    names = sorted(set(valid))
    same_letters = [candidate for candidate in names if candidate.casefold() == name.casefold()]
    longer = [candidate for candidate in names if candidate.endswith(f".{name}")]  # optimizer.lr, for lr
    if close := same_letters[:1] or longer[:3] or get_close_matches(name, names, n=1, cutoff=0.6):
        return "Did you mean " + " or ".join(f'"{each}"' for each in close) + "?"
    if not names:
        return ""
    return f"Valid names: {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"


def first_line(error: BaseException) -> str:
    """The start of a library's message, which may go on for pages."""
    return str(error).strip().partition("\n")[0]


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def listed(names: Iterable[str], most: int = 12) -> str:
    every = list(names)
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if len(every) > most else "")


def require(module: str, extra: str) -> Any:
    """Import a module of an optional extra, or say how to install it or a version that is new enough."""
    try:
        imported = import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"This needs {module}, which cannot be imported ({error}).\n"
            f'Install it from runner\'s source directory: pip install ".[{extra}]"'
        ) from error
    if (package := module.partition(".")[0]) in OLDEST:
        require_version(package)
    return imported


def require_version(package: str) -> None:
    found, oldest = import_module(package).__version__, OLDEST[package]
    if _numbers(found) < _numbers(oldest):
        raise ConfigError(
            f"runner needs {package} {oldest} or later, and {found} is installed.\n"
            f'Upgrade it: pip install "{package}>={oldest}"'
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def own_frames(error: BaseException, package: str = "") -> str:
    """The user's part of a traceback, on lines of its own. An installed `package` counts as theirs too."""
    ours = (Path(__file__).parent, Path(sysconfig.get_path("stdlib")))

    def is_own(file: Path) -> bool:
        if "site-packages" in file.parts or "dist-packages" in file.parts:
            return package not in ("runner", "torch") and package in (*file.parts, file.stem)
        return not (file.name.startswith("<frozen") or any(map(file.is_relative_to, ours)))

    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_own(Path(frame.filename))]
    return "".join(["\n", *traceback.format_list(frames)]).rstrip()


def traceback_text(error: BaseException) -> str:
    """The traceback, from where it first leaves runner. One that never does is a bug of ours, and stays whole."""
    frames = error.__traceback__
    while frames and Path(frames.tb_frame.f_code.co_filename).is_relative_to(Path(__file__).parent):
        frames = frames.tb_next
    start = frames if own_frames(error) else error.__traceback__
    return "".join(traceback.format_exception(type(error), error, start)).rstrip()
