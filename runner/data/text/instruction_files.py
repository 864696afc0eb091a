"""The records of a file of instructions: JSON Lines, a JSON list, Parquet, or a table."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from runner.data.shards.kinds import Record, kind_of, opened, reading
from runner.data.shards.records import read_records
from runner.data.text.conversations import Layout
from runner.errors import ConfigError, require

if TYPE_CHECKING:
    from runner.data.tables.sheet import Sheet

MAX_MIB = 1024
SHEETS = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods")
_BEFORE_JSON = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # a byte order mark, and blanks in UTF-8 or UTF-16


def instruction_records(path: Path, layout: Layout, encoding: str | None = None) -> Iterator[tuple[str, Record]]:
    """Each record, after its place, such as "line 12"."""
    kind = kind_of(path)
    if path.suffix.lower() in SHEETS:
        return sheet_records(instruction_sheet(path, layout, encoding))
    if kind == "text":
        raise ConfigError(f"{path}: instructions are read from .jsonl, .json, .parquet, {', '.join(SHEETS)}.")
    if kind == "parquet":
        return ((place, {k: _without_nulls(v) for k, v in row.items()}) for place, row in read_records(path))
    return _listed(path) if kind == "json" and _is_list(path) else read_records(path)


def instruction_sheet(path: Path, layout: Layout, encoding: str | None) -> "Sheet":
    require("polars", "tables")
    from runner.data.tables.files import read_sheet
    from runner.data.tables.header import MissingColumn
    from runner.data.tables.names import respelt

    refusals = []
    for name in layout.leading_names():  # The reader finds the header and the delimiter by a column's name.
        try:
            sheet = read_sheet(path, [name], encoding)
        except MissingColumn as error:
            refusals.append(error)
        else:
            sheet.columns = dict(zip(respelt(list(sheet.columns), layout.names()), sheet.columns.values(), strict=True))
            return sheet
    raise ConfigError(f"{refusals[0]} Name the column of the prompts with data.prompt.")


def sheet_records(sheet: "Sheet") -> Iterator[tuple[str, Record]]:
    for row, *cells in zip(sheet.rows.tolist(), *map(sheet.text, sheet.columns), strict=True):
        yield f"row {row}", dict(zip(sheet.columns, cells, strict=True))


def _is_list(path: Path) -> bool:
    with reading(path), opened(path) as file:
        return file.read(4096).lstrip(_BEFORE_JSON).startswith(b"[")


def _listed(path: Path) -> Iterator[tuple[str, Record]]:
    data = bytearray()
    with reading(path), opened(path) as file:
        while chunk := file.read(2**24):
            data += chunk
            if len(data) > MAX_MIB * 2**20:
                raise ConfigError(f"{path} unpacks to more than the limit of {MAX_MIB:,} MiB. Make it smaller.")
    try:
        records = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{path} is not JSON in UTF-8 ({error}). It must be one list of objects, or have an object on each line."
        ) from error
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise ConfigError(f"{path}, record {number} is a {type(record).__name__}. Each must be an object.")
        yield f"record {number}", record


def _without_nulls(value: object) -> object:
    """Parquet gives each object the keys of all the others in its column, as nulls, which a template would write."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
