"""Errors that are shown as a message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class ConfigError(Exception):
    """Bad config or input. Before the first step it ends the command with exit code 2."""


class ComponentError(ConfigError):
    """A user's own component refused its arguments. In a sweep this fails that job alone."""


class RunError(Exception):
    """A run cannot go on, for a reason that the message gives in full."""


class Diverged(RunError):
    """The loss or the weights are no longer finite."""


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence with the valid name nearest to `name`, or with the valid names if none is near."""
    names = sorted(set(valid))
    same_letters = [candidate for candidate in names if candidate.casefold() == name.casefold()]
    if close := same_letters or get_close_matches(name, names, n=1, cutoff=0.6):
        return f'Did you mean "{close[0]}"?'
    if not names:
        return ""
    return f"Valid names: {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"


def require(module: str, extra: str) -> Any:
    """Import a module of an optional extra, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"This needs {module}, which cannot be imported ({error}).\n"
            f'Install it from runner\'s source directory: pip install ".[{extra}]"'
        ) from error
