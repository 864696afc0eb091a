"""Writing rows to CSV, Parquet or JSON lines, a chunk of columns at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from runner.errors import ConfigError, require
from runner.report.spreadsheet import as_cell
from runner.system.files import atomic

if TYPE_CHECKING:
    import polars as pl
    from pyarrow.parquet import ParquetWriter

Column = np.ndarray | Sequence[object]
_SUFFIXES = (".csv", ".parquet", ".jsonl")


@contextmanager
def row_file(path: Path, flag: str) -> Iterator[Callable[[Mapping[str, Column]], None]]:
    """The file takes its name when the block ends, so a failure leaves an earlier one as it was."""
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise ConfigError(f"{flag}: {path} must be a file whose name ends in .csv, .parquet or .jsonl.")
    require("polars", "text")
    if path.suffix.lower() == ".parquet":
        require("pyarrow.parquet", "shards")
    with atomic(path.expanduser().absolute()) as temporary, temporary.open("wb") as file, ExitStack() as stack:
        yield _Writer(file, path.suffix.lower(), stack).write


class _Writer:
    def __init__(self, file: BinaryIO, suffix: str, stack: ExitStack) -> None:
        self.file, self.suffix, self.stack = file, suffix, stack
        self.schema: pl.Schema | None = None
        self.parquet: ParquetWriter | None = None

    def write(self, columns: Mapping[str, Column]) -> None:
        import polars as pl

        frame = pl.DataFrame([self._series(name, column) for name, column in columns.items()])
        is_first, self.schema = self.schema is None, self.schema or frame.schema
        frame = frame.select(name if name in frame.columns else pl.lit(None).alias(name) for name in self.schema)
        if self.suffix == ".csv":
            frame.rename(lambda name: str(as_cell(name))).write_csv(self.file, include_header=is_first)
        elif self.suffix == ".jsonl":
            frame.write_ndjson(self.file)
        else:
            from pyarrow.parquet import ParquetWriter

            table = frame.cast(self.schema).to_arrow()
            self.parquet = self.parquet or self.stack.enter_context(ParquetWriter(self.file, table.schema))
            self.parquet.write_table(table)

    def _series(self, name: str, column: Column) -> "pl.Series":
        import polars as pl

        if isinstance(column, np.ndarray) and column.dtype != object:
            return pl.Series(name, np.ascontiguousarray(column))
        values = list(column)
        kinds = set(map(type, values)) - {type(None)}
        if name == "loss" or kinds in ({float}, {int, float}):
            return pl.Series(name, values, pl.Float64)
        if kinds in ({int}, {bool}):
            return pl.Series(name, values)
        texts = values if kinds <= {str} else [None if value is None else str(value) for value in values]
        written = {text: self._text(str(text)) for text in set(texts) - {None}}
        return pl.Series(name, list(map(written.get, texts)), pl.String)

    def _text(self, text: str) -> object:
        text = text.encode(errors="backslashreplace").decode()  # A file's name need not be Unicode.
        return as_cell(text) if self.suffix == ".csv" else text
