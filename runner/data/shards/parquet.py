"""The rows of Parquet files, a few at a time however large their row groups are."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config.tree import under
from runner.data.shards.kinds import RECORD_BYTES, Record, too_large, unreadable
from runner.errors import ConfigError, require, suggestion

if TYPE_CHECKING:
    from pyarrow import RecordBatch
    from pyarrow.parquet import FileMetaData


def batches(path: Path, fields: Sequence[str] | None, size: int = 2**20, most: int = 4096) -> "Iterator[RecordBatch]":
    """Each has about `size` bytes, and at `most` so many rows."""
    arrow, parquet = require("pyarrow", "shards"), require("pyarrow.parquet", "shards")
    try:
        with parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True) as file:
            names = file.schema_arrow.names
            if missing := [field for field in fields or () if field not in names]:
                raise ConfigError(f'{path} has no column "{missing[0]}". {suggestion(missing[0], names)}')
            total = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
            count = min(max(size * file.metadata.num_rows // max(total, 1), 1), most)
            _check_stated_sizes(path, file.metadata, fields)
            before = 0
            for batch in file.iter_batches(count, columns=fields and list(fields), use_threads=False):
                for row in range(len(batch)) if batch.nbytes > RECORD_BYTES else ():
                    if batch.slice(row, 1).nbytes > RECORD_BYTES:
                        raise too_large(path, f"row {before + row + 1}")
                before += len(batch)
                yield batch
    except (OSError, arrow.ArrowException) as error:
        raise unreadable(path, error) from error


def _check_stated_sizes(path: Path, metadata: "FileMetaData", fields: Sequence[str] | None) -> None:
    """Before anything is unpacked, refuse a row group whose rows are too large on average."""
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        columns = map(group.column, range(group.num_columns))
        read = (each for each in columns if not fields or under(each.path_in_schema, *fields))
        if sum(each.total_uncompressed_size for each in read) > max(group.num_rows, 1) * RECORD_BYTES:
            raise too_large(path, f"row group {number + 1}", "Split its large rows, or remove them.")


def rows(path: Path, batch: "RecordBatch", before: int) -> list[Record]:
    """`before` rows precede `batch`."""
    try:
        return batch.to_pylist()
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            raise ConfigError(f"{path}, row {before + 1} cannot be read: {error}. Fix or remove it.") from error
    return [rows(path, batch.slice(row, 1), before + row)[0] for row in range(len(batch))]


def packed(batch: "RecordBatch") -> bytes:
    arrow = require("pyarrow", "shards")
    sink, options = arrow.BufferOutputStream(), arrow.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with arrow.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def unpacked(data: bytes) -> "RecordBatch":
    ipc = require("pyarrow", "shards").ipc
    return ipc.open_stream(data, options=ipc.IpcReadOptions(use_threads=False)).read_next_batch()
