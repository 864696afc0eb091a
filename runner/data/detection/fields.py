"""Reading the values in annotation files, with errors that say where a bad one is."""

import json
import math
import re
import reprlib
from pathlib import Path
from typing import Any

from runner.data.limits import check_file
from runner.data.text_files import nfc
from runner.errors import ConfigError

_UNWRITABLE = re.compile("[\0\ud800-\udfff]")
_LONGEST_NAME, _LONGEST_PATH = 1000, 4096


def read_json(path: Path, max_mib: int, what: str) -> Any:
    check_file(path, max_mib, what)
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}. Correct it, and save it as UTF-8.") from error


def shortened(value: object) -> str:
    """For a message. It never spells out all of a value, which may be vast."""
    short = reprlib.Repr()
    short.maxlevel = 2
    return short.repr(value)


def class_name(value: object, where: str) -> str:
    if isinstance(value, list | dict):
        raise ConfigError(f'{where}: {shortened(value)} is not the name of a class. Give one text, such as "cat".')
    if value is None or not str(value).strip():
        raise ConfigError(f"{where} has no name. Give it its class.")
    if len(name := str(value).strip()) > _LONGEST_NAME or _UNWRITABLE.search(name):
        raise ConfigError(
            f"{where}: {shortened(name)} is not the name of a class. Give up to {_LONGEST_NAME:,} characters."
        )
    return nfc(name)


def path_text(value: object, where: str) -> str:
    if not isinstance(value, str) or len(value) > _LONGEST_PATH or _UNWRITABLE.search(value):
        raise ConfigError(f"{where}: {shortened(value)} cannot be the path of a file or a folder. Correct it.")
    return value


def number(value: Any, where: str) -> float:
    try:
        if math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"{where}: {shortened(value)} is not a number. Write it like 12 or 12.5.")


def flag(value: object, where: str) -> bool:
    """A flag that is absent or empty is off."""
    word = "" if value is None else str(value).strip().lower()
    if word not in ("", "0", "0.0", "false", "no", "unspecified", "1", "1.0", "true", "yes"):
        raise ConfigError(f"{where}: {shortened(value)} is not a flag. Write 0 or 1.")
    return word in ("1", "1.0", "true", "yes")


def stated_size(width: object, height: object, where: str) -> tuple[float, float] | None:
    """None where a tool has left it out or written zeros."""
    if not (str(width or "").strip() and str(height or "").strip()):
        return None
    size = number(width, f"{where}: width"), number(height, f"{where}: height")
    return size if all(size) else None
