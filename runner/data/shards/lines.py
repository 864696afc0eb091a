"""The records of JSON Lines and of plain text."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from runner.data.shards.kinds import Piece, Record
from runner.errors import ConfigError

LINE = "\n"


def pieces(file: IO[bytes], separator: str | None, before: int = 0) -> Iterator[Piece]:
    """`before` lines precede `file`. What has only white space is no record."""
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
                    yield Piece(number, line.rstrip(b"\r\n"), offset, number)
            elif mark is None or line.strip() != mark:
                held.append(line)
            else:
                if (raw := b"".join(held)).strip():
                    yield Piece(number - len(held), raw.rstrip(b"\r\n"), offset, number)
                held = []
    if (raw := b"".join(held)).strip():
        yield Piece(number + 1 - len(held), raw if mark is None else raw.rstrip(b"\r\n"), offset, number)


def text_record(path: Path, piece: Piece) -> Record:
    text = _text(path, piece)
    return {"text": text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text}


def json_record(path: Path, piece: Piece) -> Record:
    try:
        record = json.loads(_text(path, piece))
    except (ValueError, RecursionError) as error:
        why = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        cure = "Convert a list with jq -c '.[]'." if piece.raw.startswith(b"[") else "Mend or remove it."
        raise ConfigError(
            f"{path}, line {piece.place} is not JSON ({why}). Each line must be one whole object. {cure}"
        ) from error
    if not isinstance(record, dict):
        raise ConfigError(
            f"{path}, line {piece.place} is a {type(record).__name__}, and each line must be one object, "
            'such as {"text": "..."}.'
        )
    return record


def _text(path: Path, piece: Piece) -> str:
    raw: bytes = piece.raw
    try:
        if (bad := raw.find(0)) < 0:
            return raw.decode()
    except UnicodeDecodeError as error:
        bad = error.start
    line = int(piece.place) + len(raw[: bad + 1].splitlines()) - 1
    raise ConfigError(
        f"{path}, line {line} is not text in UTF-8: it has the byte {raw[bad]:#04x}. "
        "Save the file as UTF-8, or leave it out."
    )
