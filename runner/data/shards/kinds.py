"""Telling a file's format and compression from its name, and opening it."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from runner.errors import ConfigError, require

Kind = Literal["json", "parquet", "tar", "text"]
KINDS = "JSON Lines (.jsonl), Parquet (.parquet), WebDataset (.tar) and plain text in UTF-8"
_KINDS: dict[str, Kind] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".tar", ".tgz"), "tar"),
}
# These may pass for text, and their records would come out wrong.
_OTHERS = (".csv", ".tsv", ".pdf")
Record = dict[str, object]
RECORD_BYTES = 2**28  # text8 is one line of 100 MB.
_DEPTH = 100  # Python copies and pickles by recursion, which ends at a few hundred levels.


class RawRecord(NamedTuple):
    """A record as it is cut from a file, not yet parsed."""

    place: int | str  # its first line, its row, or its key
    raw: Any
    end: int  # the offset from which the next can be read
    lines: int = 0  # before that offset


def _zstd(path: Path) -> IO[bytes]:
    return io.BufferedReader(require("pyarrow", "shards").input_stream(str(path), compression="zstd"), 2**16)


_OPENERS: dict[str, Callable[[Path], Any]] = {
    **dict.fromkeys((".gz", ".gzip", ".tgz"), gzip.open),
    **dict.fromkeys((".zst", ".zstd"), _zstd),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def _suffix(path: Path) -> str:
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _OPENERS and suffix not in _KINDS else suffix


def kind_of(path: Path) -> Kind:
    return _KINDS.get(_suffix(path), "text")


def is_known(path: Path) -> bool:
    """Text goes by any name, so it is known by its first bytes."""
    if kind_of(path) != "text":
        return True
    with reading(path), opened(path) as file:
        return _suffix(path) not in _OTHERS and b"\0" not in file.read(1024)


def opened(path: Path) -> IO[bytes]:
    """Its bytes, decompressed."""
    return _OPENERS[path.suffix.lower()](path) if is_compressed(path) else path.open("rb")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, RecursionError) as error:
        raise unreadable(path, error) from error


def unreadable(path: Path, error: Exception) -> ConfigError:
    if isinstance(error, OSError) and error.errno:
        return ConfigError(f"Cannot read {path}: {error.strerror}.")
    return ConfigError(
        f"Cannot read {path}: {str(error).rstrip('.')}. It is damaged, cut short, or not what its name says. "
        "Copy it again, or leave it out."
    )


def too_large(path: Path, place: str, cure: str = "Split it, or remove it.") -> ConfigError:
    return ConfigError(f"{path}, {place}: a record may have at most {RECORD_BYTES / 2**20:g} MiB. {cure}")


def parse_json(raw: bytes | str) -> object:
    """Raises ValueError, also for nesting that is too deep."""
    try:
        value = json.loads(raw)
        if sum(map(raw.count, "[{" if isinstance(raw, str) else b"[{")) <= _DEPTH:  # type: ignore[arg-type]
            return value
        level = [value]
        for _ in range(_DEPTH + 1):
            if not (nested := [each for each in level if isinstance(each, (dict, list))]):
                return value
            level = [inner for each in nested for inner in (each.values() if isinstance(each, dict) else each)]
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {_DEPTH} levels deep")
