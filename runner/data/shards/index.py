"""Cutting shards into blocks that can be read on their own, and reading one.

A block of a plain file is a range of its bytes. A compressed file cannot be sought in, and a row group of Parquet may
be as large as its file, so their blocks are copies in the cache.
"""

import hashlib
import io
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from runner.data.cache import cached_from, discard
from runner.data.digests import digest, file_digest
from runner.data.shards import parquet, tars
from runner.data.shards.kinds import Record, is_compressed, kind_of, opened, reading
from runner.data.shards.records import parsed, raw_records
from runner.errors import ConfigError
from runner.system.progress import Ticker

# Where a block ends. The order of stored runs depends on these.
BLOCK_BYTES, BLOCK_RECORDS = 2**20, 4096
_LAYOUT = 1
_GROUP_BYTES = 2**24  # Small files share a folder of the cache.
_BLOCK = np.dtype(
    # `before` counts the lines or rows of the file that precede it.
    [("file", "<i4"), ("records", "<i4"), ("offset", "<i8"), ("bytes", "<i8"), ("before", "<i8"), ("crc", "<u4")]
)
Block = Callable[[int], tuple[str, Record]]  # from a record's number in it to its place and itself


class Index:
    def __init__(self, files: Sequence[Path], fields: Sequence[str] | None, separator: str | None) -> None:
        self.files, self.fields, self.separator = files, fields, separator
        self._copies: list[Path] = []  # by file
        self._ticker, self._indexed = Ticker(), 0  # records that this process has indexed
        tables, digests = [], []
        for group in _groups(files):
            first, settings = len(self._copies), (_LAYOUT, BLOCK_BYTES, BLOCK_RECORDS, fields, separator)
            folder = cached_from("shards", group, settings, partial(self._build, group, first), ["copies"])
            tables.append(np.load(folder / "blocks.npy"))
            digests += json.loads((folder / "digests.json").read_text())
            tables[-1]["file"] += first
            self._copies += [folder / "copies"] * len(group)
        self.blocks = np.concatenate(tables)
        self.digest = digest(digests, np.ascontiguousarray(self.blocks["records"]))

    def read(self, number: int) -> Block:
        file, _, offset, size, before, crc = self.blocks[number].tolist()
        path = self.files[file]
        kind, stored = kind_of(path), self._copies[file] if _is_copied(path) else path
        with reading(stored), stored.open("rb") as stream:
            stream.seek(offset)
            data = stream.read(size)
        if zlib.crc32(data) != crc:
            if stored != path:
                discard(stored.parent)
            cure = "Restore it, and start" if stored == path else "To have it made anew, start"
            raise ConfigError(f"{stored} has changed since it was indexed. {cure} or resume the run again.")
        if kind == "parquet":
            batch = parquet.unpacked(data)
            return lambda row: (f"row {before + row + 1}", parquet.rows(path, batch.slice(row, 1), before + row)[0])
        data = data if stored == path else zlib.decompress(data)
        content = io.BytesIO(data + tars.END if kind == "tar" else data)
        found = list(raw_records(path, kind, content, self.separator, before))
        return lambda number: parsed(path, kind, found[number], self.fields)

    def _build(self, group: list[Path], first: int, folder: Path) -> None:
        tables, digests = [], []
        with (folder / "copies").open("wb") as copies:
            for file, path in enumerate(group):
                rows, offset, content = [], 0, hashlib.sha256()
                is_parquet = kind_of(path) == "parquet"
                for data, records, before in self._cut_rows(path) if is_parquet else self._cut(path):
                    if not is_parquet:
                        content.update(data)
                        data = zlib.compress(data, 1) if is_compressed(path) else data
                    if _is_copied(path):
                        offset = copies.tell()
                        copies.write(data)
                    rows.append((file, records, offset, len(data), before, zlib.crc32(data)))
                    offset += len(data)
                    self._indexed += records
                    where = f"file {first + file + 1:,} of {len(self.files):,}"
                    self._ticker.say(f"Indexing shards: {where}, {self._indexed:,} records so far.")
                tables.append(np.array(rows, _BLOCK))
                digests.append(file_digest(path) if is_parquet else content.hexdigest())
        np.save(folder / "blocks.npy", np.concatenate(tables))
        (folder / "digests.json").write_text(json.dumps(digests))

    def _cut(self, path: Path) -> Iterator[tuple[bytes, int, int]]:
        """Each block's bytes, its records, and the lines before it. Every record is parsed, to find a bad one now."""
        kind = kind_of(path)
        start = end = records = before = 0
        with reading(path), opened(path) as file, opened(path) as behind:
            for entry in raw_records(path, kind, file, self.separator):
                parsed(path, kind, entry, self.fields)
                records, end = records + 1, entry.end
                if records == BLOCK_RECORDS or end - start >= BLOCK_BYTES:
                    yield behind.read(end - start), records, before
                    start, records, before = end, 0, entry.lines
            if records:
                yield behind.read(end - start), records, before

    def _cut_rows(self, path: Path) -> Iterator[tuple[bytes, int, int]]:
        before = 0
        for batch in parquet.batches(path, self.fields, BLOCK_BYTES, BLOCK_RECORDS):
            parquet.rows(path, batch, before)
            yield parquet.packed(batch), len(batch), before
            before += len(batch)


def _is_copied(path: Path) -> bool:
    return is_compressed(path) or kind_of(path) == "parquet"


def _groups(files: Sequence[Path]) -> Iterator[list[Path]]:
    group: list[Path] = []
    total = 0
    for path in files:
        size = path.stat().st_size
        if group and total + size > _GROUP_BYTES:
            yield group
            group, total = [], 0
        group.append(path)
        total += size
    yield group
