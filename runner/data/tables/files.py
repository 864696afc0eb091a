"""From a file of any of the formats to a sheet."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from runner.data.limits import check_file
from runner.data.tables.delimited import read_delimited
from runner.data.tables.header import ROWS_SEARCHED, read_header, require_columns
from runner.data.tables.names import respelt
from runner.data.tables.sheet import Sheet, first, is_filled
from runner.data.tables.workbook_trial import tried
from runner.data.text_files import read_text
from runner.errors import ConfigError, first_line, require

log = logging.getLogger(__name__)
MAX_MIB = 1024
_PARQUET, _LINES, _WORKBOOK = (".parquet", ".pq"), (".jsonl", ".ndjson"), (".xlsx", ".xlsm", ".xls", ".ods")


def read_sheet(
    path: Path,
    wanted: Sequence[str],
    encoding: str | None = None,
    header: bool | None = True,
    as_text: Collection[str] | None = None,
) -> Sheet:
    """The file must have the `wanted` columns, in any letter case, and the sheet names them as `wanted` does.

    The cells of those in `as_text`, or of all for None, keep their spelling.
    """
    check_file(path, MAX_MIB, "a table")
    suffix = path.suffix.lower()
    if suffix in _WORKBOOK:
        names, sheet = _workbook(path, wanted, header)
    elif suffix in (*_PARQUET, *_LINES):
        names, sheet = _records(path, wanted, encoding)
    else:
        names, sheet = read_delimited(path, read_text(path, MAX_MIB, encoding).encode(), wanted, header, as_text)
    columns = {}
    for place, (name, cells) in enumerate(zip(names, sheet.columns.values(), strict=True), 1):
        if name:
            columns[name] = cells
        elif is_filled(cells).any():
            log.warning(f"{path}: column {place} has no name, and is skipped.")
    filled = np.logical_or.reduce([is_filled(cells).to_numpy() for cells in sheet.columns.values()])
    if not filled.any():
        raise ConfigError(f"{path} has no rows under its header.")
    if not filled.all():
        columns = {name: cells.filter(filled) for name, cells in columns.items()}
    sheet = replace(sheet, columns=columns, rows=sheet.rows[filled])
    if header is not False and all(cells.dtype == pl.String for cells in columns.values()):
        is_header = pl.select(pl.all_horizontal(pl.lit(cells) == name for name, cells in columns.items())).to_series()
        if (index := first(is_header)) is not None:
            raise ConfigError(f"{path}, row {sheet.rows[index]} repeats the header. Remove it.")
    return replace(sheet, columns=dict(zip(respelt(list(columns), wanted), columns.values(), strict=True)))


def _records(path: Path, wanted: Sequence[str], encoding: str | None) -> tuple[list[str], Sheet]:
    is_parquet = path.suffix.lower() in _PARQUET
    try:
        if is_parquet:
            frame = pl.read_parquet(path, glob=False)
            frame = frame.drop(name for name in frame.columns if name.startswith("__index_level_"))  # of pandas
            rows = np.arange(1, frame.height + 1)
        else:
            data = read_text(path, MAX_MIB, encoding).encode()
            frame = pl.read_ndjson(data, infer_schema_length=None)
            rows = np.flatnonzero([bool(line.strip()) for line in data.splitlines()]) + 1
    except pl.exceptions.PolarsError as error:
        kind = "Parquet" if is_parquet else "JSON Lines, with one object on each line"
        raise ConfigError(f"{path} cannot be read as {kind}: {first_line(error)}") from error
    names = [name.strip() for name in frame.columns]
    require_columns(path, names, wanted)
    return names, _sheet(path, frame, rows)


def _workbook(path: Path, wanted: Sequence[str], header: bool | None) -> tuple[list[str], Sheet]:
    """The first sheet that has the `wanted` columns, or else the first that has them in another letter case."""
    excel, refusals = require("fastexcel", "tables"), []
    fitting: list[tuple[str, list[str], int]] = []  # each sheet's title, names and rows above the data
    try:
        with tried(path) as try_sheet:
            book = excel.read_excel(path)
            for index, title in enumerate(book.sheet_names):
                try:
                    try_sheet(index, title)
                except ConfigError:
                    if not fitting:
                        raise
                    break
                top = book.load_sheet(title, header_row=None, skip_rows=0, n_rows=ROWS_SEARCHED, dtypes="string")
                head = [[(cell or "").strip() for cell in cells] for cells in top.to_polars().rows()]
                del top  # It holds all of the sheet.
                try:
                    fitting.append((title, *read_header(path, head, wanted, header)))
                except ConfigError as error:
                    refusals.append(error)
                    continue
                if {*wanted} <= {*fitting[-1][1]}:
                    del fitting[:-1]
                    break
        if not fitting:
            raise refusals[0]
        title, names, above = fitting[0]
        if len(book.sheet_names) > 1:
            log.info(f'{path}: reading the sheet "{title}", the first that has the columns.')
        frame = book.load_sheet(title, header_row=None, skip_rows=above, schema_sample_rows=None).to_polars()
    except excel.FastExcelError as error:
        raise ConfigError(f"{path} cannot be read as a workbook: {first_line(error)}") from error
    return names, _sheet(path, frame, np.arange(frame.height) + above + 1)


def _sheet(path: Path, frame: pl.DataFrame, rows: np.ndarray) -> Sheet:
    return Sheet(path, {cells.name: _plain(path, cells) for cells in frame}, rows)


def _plain(path: Path, cells: pl.Series) -> pl.Series:
    """Numbers, or else the text that a CSV file would have."""
    kind = cells.dtype
    if kind.is_nested() or kind in (pl.Binary, pl.Object):
        log.warning(f'{path}: column "{cells.name}" holds lists, objects or bytes, and is read as empty.')
        return pl.repeat("", len(cells), eager=True)
    if kind == pl.Duration:
        return cells.dt.total_microseconds() / 1e6
    if kind.is_integer():
        return cells
    if kind.is_numeric():
        # By way of text, so that a single-precision 0.1 is 0.1.
        cells = (cells if kind == pl.Float64 else cells.cast(pl.String).cast(pl.Float64)).fill_nan(None)
        if cells.is_finite().all():
            return cells
    return cells.cast(pl.String).str.strip_chars().str.normalize("NFC").fill_null("")
