"""The records of JSON Lines and of plain text."""

import codecs
import io
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from runner.data.shards.kinds import RECORD_BYTES, RawRecord, Record, parse_json, too_large
from runner.errors import ConfigError

LINE = "\n"


def raw_records(path: Path, file: IO[bytes], separator: str | None, before: int = 0) -> Iterator[RawRecord]:
    """The records of `file`, whose lines are numbered from after `before`. Blank ones are left out."""
    separator = separator and separator.replace("\\n", LINE)  # as a command line gives it
    mark = None if separator is None else separator.strip().encode()
    held, first = bytearray(), before + 1
    number, offset, end = before, 0, 0  # `end` is that of the last record, so blank lines count towards the limit.
    # Latin-1 keeps every byte, and a text reader ends a line at any of the three endings.
    with io.TextIOWrapper(file, "latin-1", newline="") as reader:
        for text in iter(partial(reader.readline, RECORD_BYTES + 1), ""):
            number, offset = number + 1, offset + len(text)
            if offset - end > RECORD_BYTES:
                if separator == LINE:
                    raise too_large(path, f"line {number}")
                raise too_large(path, f"line {first}", "Split it, or set a separator that divides the file.")
            line = text.encode("latin-1").removeprefix(codecs.BOM_UTF8)  # Joined files have one further on too.
            if separator == LINE:
                if line and not line.isspace():
                    yield RawRecord(number, line.rstrip(b"\r\n"), end := offset, number)
            elif mark is None or line.strip() != mark:
                held += line
            else:
                if held.strip():
                    yield RawRecord(first, bytes(held).rstrip(b"\r\n"), end := offset, number)
                held, first = bytearray(), number + 1
    if held.strip():
        yield RawRecord(first, bytes(held if mark is None else held.rstrip(b"\r\n")), offset, number)


def text_record(path: Path, entry: RawRecord) -> Record:
    text = _text(path, entry)
    return {"text": text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text}


def json_record(path: Path, entry: RawRecord) -> Record:
    try:
        record = parse_json(_text(path, entry))
    except ValueError as error:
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
