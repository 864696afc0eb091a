"""The records of JSON Lines and of plain text."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from runner.data.shards.kinds import RawRecord, Record
from runner.errors import ConfigError

LINE = "\n"


def raw_records(file: IO[bytes], separator: str | None, before: int = 0) -> Iterator[RawRecord]:
    """The records of `file`, whose lines are numbered from after `before`. Blank ones are left out."""
    separator = separator and separator.replace("\\n", LINE)  # as a command line gives it
    mark = None if separator is None else separator.strip().encode()
    held: list[bytes] = []
    number, offset = before, 0
    for chunk in file:
        for line in chunk.splitlines(keepends=True) if b"\r" in chunk else (chunk,):
            number, offset = number + 1, offset + len(line)
            line = line.removeprefix(codecs.BOM_UTF8)  # Files that were joined have one further on too.
            if separator == LINE:
                if line and not line.isspace():
                    yield RawRecord(number, line.rstrip(b"\r\n"), offset, number)
            elif mark is None or line.strip() != mark:
                held.append(line)
            else:
                if (raw := b"".join(held)).strip():
                    yield RawRecord(number - len(held), raw.rstrip(b"\r\n"), offset, number)
                held = []
    if (raw := b"".join(held)).strip():
        yield RawRecord(number + 1 - len(held), raw if mark is None else raw.rstrip(b"\r\n"), offset, number)


def text_record(path: Path, entry: RawRecord) -> Record:
    text = _text(path, entry)
    return {"text": text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text}


def json_record(path: Path, entry: RawRecord) -> Record:
    try:
        record = json.loads(_text(path, entry))
    except (ValueError, RecursionError) as error:
        why = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        cure = "Convert a list with jq -c '.[]'." if entry.raw.startswith(b"[") else "Fix or remove it."
        raise ConfigError(
            f"{path}, line {entry.place} is not JSON ({why}). Each line must be one whole object. {cure}"
        ) from error
    if not isinstance(record, dict):
        raise ConfigError(
            f"{path}, line {entry.place} is a {type(record).__name__}, and each line must be one object, "
            'such as {"text": "..."}.'
        )
    return record


def _text(path: Path, entry: RawRecord) -> str:
    raw: bytes = entry.raw
    try:
        if (bad := raw.find(0)) < 0:
            return raw.decode()
    except UnicodeDecodeError as error:
        bad = error.start
    line = int(entry.place) + len(raw[: bad + 1].splitlines()) - 1
    raise ConfigError(
        f"{path}, line {line} is not text in UTF-8: it has the byte {raw[bad]:#04x}. "
        "Save the file as UTF-8, or leave it out."
    )
