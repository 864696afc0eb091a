"""`hydra.verbose`: the loggers whose debug lines are shown."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from runner.config.tree import under

_names: list[str] = []  # "" is the root logger


def is_named(logger: str) -> bool:
    return logger in _names


def is_verbose(logger: str) -> bool:
    return "" in _names or under(logger, *_names)


@contextmanager
def verbose(setting: bool | str | Sequence[str]) -> Iterator[None]:
    global _names
    before = _names
    _names = [""] if setting is True else [setting] if isinstance(setting, str) else list(setting or ())
    try:
        with levels(dict.fromkeys(_names, logging.DEBUG)):
            yield
    finally:
        _names = before


@contextmanager
def levels(by_logger: Mapping[str, int]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, level in by_logger.items():
            stack.callback(logging.getLogger(name).setLevel, logging.getLogger(name).level)
            logging.getLogger(name).setLevel(level)
        yield
