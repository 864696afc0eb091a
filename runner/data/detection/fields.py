"""Reading the values in annotation files, with errors that say where a bad one is."""

import json
import math
from pathlib import Path
from typing import Any

from runner.data.limits import check_file
from runner.data.text_files import nfc
from runner.errors import ConfigError


def read_json(path: Path, max_mib: int, what: str) -> Any:
    check_file(path, max_mib, what)
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}. Correct it, and save it as UTF-8.") from error


def class_name(value: object, where: str) -> str:
    if value is None or not str(value).strip():
        raise ConfigError(f"{where} has no name. Give it its class.")
    return nfc(str(value).strip())


def number(value: Any, where: str) -> float:
    try:
        if math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"{where}: {value!r} is not a number. Write it like 12 or 12.5.")


def flag(value: object, where: str) -> bool:
    """A flag that is absent or empty is off."""
    word = "" if value is None else str(value).strip().lower()
    if word not in ("", "0", "0.0", "false", "no", "unspecified", "1", "1.0", "true", "yes"):
        raise ConfigError(f"{where}: {value!r} is not a flag. Write 0 or 1.")
    return word in ("1", "1.0", "true", "yes")


def stated_size(width: object, height: object, where: str) -> tuple[float, float] | None:
    """None where a tool has left it out or written zeros."""
    if not (str(width or "").strip() and str(height or "").strip()):
        return None
    size = number(width, f"{where}: width"), number(height, f"{where}: height")
    return size if all(size) else None
