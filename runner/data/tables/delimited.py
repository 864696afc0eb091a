"""CSV and TSV as spreadsheets save them."""

import csv
import io
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

from runner.data.tables.cells import CODE, marks
from runner.data.tables.header import ROWS_SEARCHED, Head, best_row, read_header
from runner.data.tables.names import id_names, respelt
from runner.data.tables.quotes import has_merged_rows, with_quotes_as_text
from runner.data.tables.sheet import Sheet, is_filled
from runner.errors import ConfigError

log = logging.getLogger(__name__)
_DELIMITERS = ",;\t|"


def read_delimited(
    path: Path, data: bytes, wanted: Sequence[str], header: bool | None, as_text: Collection[str] | None
) -> tuple[list[str], Sheet]:
    """The names, and a sheet whose columns go by their place. `as_text`: None for all."""
    delimiter = max(_DELIMITERS, key=lambda each: _score(_head(data, each), each, wanted, header))
    try:
        names, sheet = _read(path, data, delimiter, wanted, header, as_text)
        if not has_merged_rows(data, sheet, _needed(names)):
            return names, sheet
        refusal = None
    except ConfigError as error:
        if delimiter != "\t" or b'"' not in data:
            raise
        refusal = None if isinstance(error.__cause__, csv.Error) and b'""' not in data else error
    try:
        found = _read(path, with_quotes_as_text(data), delimiter, wanted, header, as_text)
    except ConfigError as error:
        raise refusal or error from None
    log.info(f"{path}: its quotation marks do not enclose cells, so they are read as text, and each line as a row.")
    return found


def _head(data: bytes, delimiter: str) -> Head:
    return list(islice(_rows(data[: csv.field_size_limit()], delimiter), ROWS_SEARCHED))


def _score(head: Head, delimiter: str, wanted: Sequence[str], header: bool | None) -> tuple[int, ...]:
    """After the names, a tab in every line decides: the texts between tabs may have any number of commas."""
    named, *rest = best_row(head, wanted, header)[0]
    rows = list(filter(any, head[:-1] or head))  # The last one may be cut off.
    is_padding = all(cells[0].endswith(tuple(_DELIMITERS)) for cells in rows)
    is_unclosed = len(head) == 1 and "\t" in "".join(head[0])  # A quotation mark has made one cell of them all.
    return named, delimiter == "\t" and not is_padding and (is_unclosed or all(len(cells) > 1 for cells in rows)), *rest


def _read(
    path: Path, data: bytes, delimiter: str, wanted: Sequence[str], header: bool | None, as_text: Collection[str] | None
) -> tuple[list[str], Sheet]:
    head = _head(data, delimiter)
    names, above = read_header(path, head, wanted, header)
    sample = [cells for cells in head[above:] if len(cells) >= len(names)]
    kinds = [
        None if as_text is None or name in as_text else _kind([cells[place] for cells in sample])
        for place, name in enumerate(respelt(names, wanted))
    ]
    # As a number, the id 1.10 would be 1.1.
    pointed = [place for place in map(names.index, id_names(names)) if kinds[place] == pl.Float64]
    kinds = [None if place in pointed else kind for place, kind in enumerate(kinds)]
    columns = None
    has_inches = any('"' in cell for cells in head[:above] for cell in cells)  # Polars would skip too far.
    if not (has_inches or _has_loose_quotes(data, delimiter)):
        with suppress(pl.exceptions.PolarsError):
            columns = _columns(data, delimiter, above, kinds)
    if columns is None or _may_have_short_rows(data, delimiter, above, columns, _needed(names)):
        data = _tidied(path, data, delimiter, above, names)
        columns = _columns(data, delimiter, 1, kinds)
    rows = np.arange(above + 1, above + 1 + len(columns[0]), dtype=np.int32)
    has_points = bool(pointed) or any(cells.dtype == pl.Float64 for cells in columns)
    return names, Sheet(path, {cells.name: cells for cells in columns}, rows, delimiter, has_points)


def _rows(data: bytes, delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8", errors="ignore")  # A head may end within a character.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return ([cell.strip() for cell in cells] for cells in reader)


def _needed(names: list[str]) -> int:
    return max(place for place, name in enumerate(names) if name) + 1


def _kind(sample: list[str]) -> type[pl.DataType] | None:
    """The type to try first, which takes half the memory of text."""
    cells = list(filter(None, sample))
    if cells and all(re.fullmatch(r"-?[0-9]+", cell) for cell in cells):
        return pl.Int64
    found = list(map(marks, cells))
    return pl.Float64 if ["."] in found and all("." in each for each in found) else None


def _columns(data: bytes, delimiter: str, above: int, kinds: list[type[pl.DataType] | None]) -> list[pl.Series]:
    schema = {str(place): pl.String for place in range(len(kinds))}
    scan = pl.scan_csv(data, has_header=False, separator=delimiter, skip_rows=above, schema=schema)

    def text(name: str) -> pl.Expr:
        return pl.col(name).str.strip_chars().fill_null("")

    def typed(name: str, kind: type[pl.DataType]) -> list[pl.Expr]:
        cells, values = pl.col(name), pl.col(name).cast(kind, strict=False)
        is_odd = (cells != "") & (~values.is_finite().fill_null(False) | cells.str.contains(CODE))
        return [values, is_odd.alias(f"odd {name}")]

    reads = [typed(name, kind) if kind else [text(name)] for name, kind in zip(schema, kinds, strict=True)]
    frame = scan.select(each for read in reads for each in read).collect(engine="streaming")
    if odd := [name for name in schema if f"odd {name}" in frame and frame[f"odd {name}"].any()]:
        frame = frame.with_columns(scan.select(map(text, odd)).collect(engine="streaming").get_columns())
    return [frame[name] for name in schema]


def _has_loose_quotes(data: bytes, delimiter: str) -> bool:
    """Quotes after a space or within a cell, which Polars reads otherwise than a spreadsheet does."""
    inner = f'[^{delimiter}\\n"]'
    return b'"' in data and bool(re.search(f'"(?:(?<={inner}"){inner}|(?<=[{delimiter}\\n] "))'.encode(), data))


def _may_have_short_rows(data: bytes, delimiter: str, above: int, columns: list[pl.Series], needed: int) -> bool:
    """Polars fills a short row with empty cells, so the delimiters are counted."""
    if any(is_filled(cells).any() for cells in columns[needed:]):
        return True
    if is_filled(columns[needed - 1]).all():
        return False
    inside = sum(int(c.str.count_matches(delimiter, literal=True).sum()) for c in columns if c.dtype == pl.String)
    on_top = sum(
        max(len(cells) - 1, 0) + "".join(cells).count(delimiter) for cells in islice(_rows(data, delimiter), above)
    )
    return data.count(delimiter.encode()) - inside - on_top != (len(columns) - 1) * len(columns[0])


def _tidied(path: Path, data: bytes, delimiter: str, above: int, names: list[str]) -> bytes:
    """The rows with strict quotes and one length, under one line of names. It names the row that cannot be so."""
    needed, number = _needed(names), above
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n")
    writer.writerow(range(len(names)))
    try:
        for number, cells in enumerate(islice(_rows(data, delimiter, strict=True), above, None), above + 1):
            if any(cells) and (len(cells) < needed or any(cells[needed:])):
                is_short = len(cells) < needed
                at = f'ends before column "{names[len(cells)]}"' if is_short else "has cells past the last column"
                raise ConfigError(
                    f"{path}, row {number} {at}: it has {len(cells)} cells and the header {needed}. Remove the row if "
                    f"it is not data, and quote cells that hold {delimiter!r}."
                )
            writer.writerow((cells + [""] * len(names))[: len(names)])
    except csv.Error as error:
        raise ConfigError(f"{path}, row {number + 1}: {error}. Check its quotes.") from error
    if number == above:
        raise ConfigError(f"{path} has no rows under its header.")
    return out.getvalue().encode()
