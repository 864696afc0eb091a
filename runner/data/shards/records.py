"""Finding shards, and reading their records from first to last."""

import glob
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

from runner.data.shards import lines, parquet, tars
from runner.data.shards.kinds import KINDS, Kind, RawRecord, Record, is_known, kind_of, opened, reading
from runner.data.shards.lines import LINE
from runner.errors import ConfigError, suggestion

_PARSERS = {"json": lines.json_record, "text": lines.text_record, "tar": tars.record}


def find_files(files: str | Sequence[str], key: str) -> list[Path]:
    """Sorted, and each file once, however many links lead to it. A pattern that begins with "!" leaves files out."""
    patterns = [os.fspath(pattern) for pattern in ([files] if isinstance(files, str | Path) else files)]
    unwanted = [os.path.expanduser(pattern[1:]) for pattern in patterns if pattern.startswith("!")]
    unwanted = [form for rule in unwanted for form in (f"*/{rule}", os.path.abspath(rule))]
    matched = {name for pattern in patterns if not pattern.startswith("!") for name in _matches(pattern, key)}
    by_target: dict[str, Path] = {}
    for name in sorted(matched):
        if not any(fnmatchcase(name, rule) for rule in unwanted):
            by_target.setdefault(os.path.realpath(name), Path(name))
    if not by_target:
        raise ConfigError(f"{key}: {patterns} selects no file. Give a pattern such as data/*.jsonl.")
    for path in by_target.values():
        if not is_known(path):
            raise ConfigError(
                f"{key}: {path} is not in a supported format. Those are {KINDS}. Convert it, or leave it out with a "
                f'second pattern: ["{patterns[0]}", "!{f"*{path.suffix}" if path.suffix else path.name}"].'
            )
    return list(by_target.values())


def read_records(
    path: Path, fields: Sequence[str] | None = None, separator: str | None = LINE
) -> Iterator[tuple[str, Record]]:
    """Each record, after its place, such as "line 12". With `fields`, it must have those, and has no others.

    Plain text gives {"text": ...}: a line, what lies between lines that are `separator`, or with None the file.
    """
    kind = kind_of(path)
    if kind == "parquet":
        before = 0
        for batch in parquet.batches(path, fields):
            for number, row in enumerate(parquet.rows(path, batch, before), before + 1):
                yield f"row {number}", row
            before += len(batch)
        return
    with reading(path), opened(path) as file:
        for entry in raw_records(path, kind, file, separator):
            yield parsed(path, kind, entry, fields)


def raw_records(path: Path, kind: Kind, file: IO[bytes], separator: str | None, before: int = 0) -> Iterator[RawRecord]:
    if kind == "tar":
        return tars.raw_records(path, file)
    return lines.raw_records(path, file, separator if kind == "text" else LINE, before)


def parsed(path: Path, kind: Kind, entry: RawRecord, fields: Sequence[str] | None) -> tuple[str, Record]:
    place, record = f"{'sample' if kind == 'tar' else 'line'} {entry.place}", _PARSERS[kind](path, entry)
    try:
        return place, record if fields is None else {field: record[field] for field in fields}
    except KeyError as error:
        field = error.args[0]
        raise ConfigError(f'{path}, {place} has no field "{field}". {suggestion(field, record)}') from None


def _matches(pattern: str, key: str) -> list[str]:
    name = os.path.expanduser(pattern)
    found = [name] if os.path.isfile(name) else glob.glob(name, recursive=True)
    if files := [os.path.abspath(entry) for entry in found if not os.path.isdir(entry)]:
        return files
    if found:
        advice = f"It names a folder: write {os.path.join(pattern, '*')}, or {os.path.join(pattern, '**', '*')}."
    elif "://" in pattern:
        advice = "Only files on this machine are read: download or mount them."
    else:
        advice = "A pattern may have *, ?, [0-9] and **."
    raise ConfigError(f"{key}: no file matches {pattern if '://' in pattern else os.path.abspath(name)}. {advice}")
